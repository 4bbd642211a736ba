"""Drives each view in Chromium: `make test-console`."""

import re
import shutil
import subprocess
import sys
from contextlib import contextmanager

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.jobs.support import submit_long
from tests.server import serve
from tests.service.bodies import npy_file, safetensors_file

QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync"

expect.set_options(timeout=15_000)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def http():
    with serve() as url, httpx.Client(base_url=url, timeout=120, trust_env=False) as client:
        yield client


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


@pytest.fixture
def page(browser, http):
    with visit(browser, str(http.base_url)) as opened:
        expect(cells(opened).first).to_be_visible()
        yield opened


def cells(page):
    return page.locator(".matrix tbody td")


def multiply(page, a, b="1 0\n0 1"):
    page.get_by_label("Matrix A").fill(a)
    page.get_by_label("Matrix B").fill(b)
    page.keyboard.press("Control+Enter")


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


@pytest.mark.parametrize(
    "text",
    [
        "[[1.5, -2], [3, 4000]]",
        "1.5\t-2\r\n3\t4000\r\n",
        "\ufeff1,5;−2\n3;4000",
        "1.5\t-2\n3\t4,000",
        "array([[ 1.5e+00, -2.0e+00],\n       [ 3.0e+00,  4.0e+03]], dtype=float32)",
        "[1.5 -2; 3 4000]",
    ],
)
def test_pastes_as_people_make_them(page, text):
    multiply(page, text)
    expect(cells(page)).to_have_text(["1.5", "-2", "3", "4000"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,234\t2\n3\t4", "could be 1234 or 1.234"),
        ("1 2\n3", "Row 2 has 1 cell"),
        ("x\ty\n1\t2", "headings"),
        ("[[1, ..., 2]]", "left out in printing"),
        ("1\t<b>2</b>", "“<b>2</b>”"),
        ("1 2 3", "K = 3"),
    ],
)
def test_a_doubtful_paste_says_why(page, text, words):
    multiply(page, text)
    expect(page.locator("form")).to_contain_text(words)


def test_a_file_a_heat_map_and_snippets_that_run(page, tmp_path):
    (tmp_path / "my a.npy").write_bytes(npy_file(np.full((30, 4), 2, np.float32)))
    page.get_by_role("group", name="Operand A").locator("[type=file]").set_input_files(
        tmp_path / "my a.npy"
    )
    expect(page.get_by_text("30 × 4 · float32")).to_be_visible()
    page.get_by_role("button", name="Multiply").click()
    expect(cells(page)).to_have_count(150)
    page.get_by_text("Heat map").click()
    expect(page.get_by_role("img", name="Heat map of out")).to_be_visible()
    expect(page.get_by_role("region", name="Time on the server")).to_contain_text("compute")
    for language, shell in (("curl", "bash"), ("Python", sys.executable)):
        page.get_by_text(language, exact=True).click()
        code = page.get_by_role("group", name="Code").inner_text()
        printed = subprocess.check_output([shell, "-c", code], cwd=tmp_path)
        assert b"[-2.0,8.0,2.0,10.0,8.0]" in printed.replace(b" ", b"")


def test_plan(page):
    page.get_by_role("link", name="Plan").click()
    expect(page.get_by_text("gives 256 × 512 · float32")).to_be_visible()
    page.get_by_label("Shape of A").fill("37x23")
    expect(page.locator("form")).to_contain_text("K = 23")
    page.get_by_label("Shape of B").fill("(23, 51)")
    page.get_by_label("Kernel", exact=True).select_option("reshaped_only_rhs")
    page.get_by_label("n0").fill("5")
    expect(page.get_by_label("n0")).to_have_accessible_description(re.compile("n0 is 5"))
    page.get_by_label("n0").fill("8")
    expect(page.get_by_role("group", name="Packed B")).to_be_visible()
    expect(page.locator(".candidate")).to_have_count(1)
    page.get_by_role("button", name="Benchmark").click()
    expect(page.locator(".candidate")).to_contain_text("× the estimate")


def test_the_drawn_layout_is_the_documented_one(page):
    row = page.evaluate(
        """async () => {
          const { packedPlace } = await import("./console/plan/packing.js");
          const packing = { lines: 2, depth: 2, tiles: 2, interleave: true, alongK: true };
          const row = [];
          for (let i = 0; i < 8; i++) row[packedPlace(packing, i >> 2, i % 4)[1]] = i;
          return row;
        }"""
    )
    assert row == [0, 4, 2, 6, 1, 5, 3, 7]


def test_tensors(page, http):
    page.get_by_role("link", name="Tensors").click()
    checkpoint = safetensors_file({"fc.weight": np.eye(4, dtype="f4")})
    files = [file("<i>w (1).npy", npy_file(np.eye(3))), file("model.safetensors", checkpoint)]
    page.locator("[type=file]").set_input_files(files)
    listing = page.get_by_role("group", name="Stored tensors")
    expect(listing.locator("code")).to_have_text(["_i_w_1_", "fc.weight"])
    expect(page.get_by_text("<i>w (1).npy")).to_be_visible()
    page.get_by_role("button", name="Delete _i_w_1_").click()
    page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(listing.locator("code")).to_have_text(["fc.weight"])
    assert [each["name"] for each in http.get("/v1/tensors").json()["tensors"]] == ["fc.weight"]


def test_live(page, http):
    page.get_by_role("link", name="Live").click()
    expect(page.get_by_role("group", name="Engines")).to_contain_text("opencl")
    job = submit_long(http)
    expect(page.get_by_role("group", name="Jobs")).to_contain_text("running")
    expect(page.get_by_role("region", name="Queue")).to_contain_text(re.compile(r"\d s"))
    while "s" not in page.get_by_role("region", name="Latency").locator("output").inner_text():
        http.post("/v1/gemm", json={"a": [1], "b": [1]})
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("group", name="Jobs")).to_contain_text("cancelled")
    assert http.get(job).json()["state"] == "cancelled"


def test_the_key_is_asked_for_and_the_keyboard_suffices(browser):
    with serve(env={"GEMM_API_KEY": "sésame"}) as url, visit(browser, url, ["401"]) as page:
        for key, sign in (("wrong", "did not accept"), ("sésame", "Multiply two matrices")):
            expect(page.get_by_label("API key")).to_be_focused()
            page.keyboard.type(key)
            page.keyboard.press("Enter")
            expect(page.get_by_text(sign)).to_be_visible()
        for _ in range(3):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page).to_have_title("Plan · gemm-service")


@pytest.mark.parametrize(("scheme", "text"), [("light", "27, 27, 35"), ("dark", "236, 236, 241")])
def test_every_view_fits_a_phone(browser, http, scheme, text):
    size = {"width": 360, "height": 740}
    with visit(browser, str(http.base_url), viewport=size, color_scheme=scheme) as page:
        for view in ("Plan", "Tensors", "Live", "Try"):
            page.get_by_role("link", name=view).click()
            expect(page.locator("table, .candidate, .dropzone").first).to_be_visible()
            assert page.locator("html").evaluate("page => page.scrollWidth") <= size["width"]
        expect(page.locator("body")).to_have_css("color", f"rgb({text})")
