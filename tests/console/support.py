"""What the checks in a browser share."""

from contextlib import contextmanager

from playwright.sync_api import expect

QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"
OWN_NAME, REBOUND_NAME = "gemm.test", "rebound.test"
NAMES = f"--host-resolver-rules=MAP {OWN_NAME} 127.0.0.1, MAP {REBOUND_NAME} 127.0.0.1"

expect.set_options(timeout=15_000)


@contextmanager
def visit(browser, url, allowed=(), **options):
    """Fails if the page logs an error that names nothing of `allowed`, or calls another host."""
    errors, requests = [], []
    with browser.new_context(**options) as context:
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(url)
        yield page
    assert [each for each in errors if not any(word in each for word in allowed)] == []
    assert [each for each in requests if not each.removeprefix("blob:").startswith(url)] == []


def go_to(page, view):
    """The click returns before `hashchange`, while the old view's elements still match."""
    page.get_by_role("link", name=view, exact=True).click()
    expect(page).to_have_title(f"{view} · gemm-service")


def cells(page):
    return page.locator(".matrix tbody td")


def multiply(page, a, b="1 0\n0 1"):
    page.get_by_label("Matrix A").fill(a)
    page.get_by_label("Matrix B").fill(b)
    page.keyboard.press("Control+Enter")


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}
