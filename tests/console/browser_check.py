"""Drives each view in Chromium: `make test-console`."""

import json
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.support import OWN_NAME, REBOUND_NAME, cells, file, go_to, multiply, visit
from tests.jobs.support import finished, submit, submit_long
from tests.store.support import put
from tests.support.bodies import JSON, NPY, npy_file, result, safetensors_file
from tests.support.server import AS_IF_BEYOND_LOOPBACK, samples, serve


@pytest.mark.parametrize(
    "text",
    [
        "[[1.5, -2], [3, 4000]]",
        "1.5\t-2\r\n3\t4000\r\n",
        "\ufeff1,5;−2\n3;4000",
        "1.5\t-2\n3\t4,000",
        "array([[ 1.5e+00, -2.0e+00],\n       [ 3.0e+00,  4.0e+03]], dtype=float32)",
        "[1.5 -2; 3 4000]",
        "1.5 -2; 3 4000",
        "item\tx\ty\nbolt\t1.5\t-2\nnut\t3\t4000",
    ],
)
def test_pastes_as_people_make_them(page, text):
    multiply(page, text)
    expect(cells(page)).to_have_text(["1.5", "-2", "3", "4000"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1,234\t2\n3\t4", "decimals or of thousands"),
        ("1 2\n3", "line 2 has 1 cell"),
        ("1\t2\n#N/A\t4", "#N/A"),
        ("1,2;3,4", "Put brackets"),
        ("[[1, ..., 2]]", "left out in printing"),
        ("1\t<b>2</b>", "'<b>2</b>'"),
        ("1 2 3", "K = 3"),
    ],
)
def test_a_doubtful_paste_says_why(page, text, words):
    multiply(page, text)
    expect(page.locator("form")).to_contain_text(words)


def test_a_doubt_is_settled_and_the_reading_is_shown(page):
    multiply(page, "1.234,50\n2.345,60", "1")
    expect(page.locator("form")).to_contain_text("may be one number")
    page.get_by_label("How to read A").fill("decimal=comma")
    page.keyboard.press("Control+Enter")
    expect(cells(page)).to_have_text(["1234.5", "2345.6"])
    expect(page.locator("form")).to_contain_text("a decimal comma")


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
    go_to(page, "Plan")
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
          const packing = { lines: 2, depth: 2, tiles: 2, interleave: true, along_k: true };
          const row = [];
          for (let i = 0; i < 8; i++) row[packedPlace(packing, i >> 2, i % 4)[1]] = i;
          return row;
        }"""
    )
    assert row == [0, 4, 2, 6, 1, 5, 3, 7]


def test_tensors(page, http):
    go_to(page, "Tensors")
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
    http.delete("/v1/tensors/fc.weight")


def test_live(page, http):
    go_to(page, "Live")
    expect(page.get_by_role("group", name="Engines")).to_contain_text("opencl")
    job = submit_long(http)
    expect(page.get_by_role("group", name="Jobs")).to_contain_text("running")
    expect(page.get_by_role("region", name="Queue")).to_contain_text(re.compile(r"\d s"))
    while "s" not in page.get_by_role("region", name="Latency").locator("output").inner_text():
        http.post("/v1/gemm", json={"a": [1], "b": [1]})
    page.get_by_role("button", name="Cancel").click()
    expect(page.get_by_role("group", name="Jobs")).to_contain_text("cancelled")
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    assert http.get(job).json()["state"] == "cancelled"


def test_cancel_just_after_the_end_keeps_the_result(browser, http, size):
    job = submit(http, json={"a": [2], "b": [3]})
    finished(http, job)
    late = http.get(job).json() | {"state": "running"}
    with visit(browser, str(http.base_url), ["409"], viewport=size) as page:
        page.route("**/v1/jobs", lambda route: route.fulfill(json={"jobs": [late]}))
        go_to(page, "Live")
        with page.expect_response(lambda reply: reply.request.method != "GET") as clicked:
            page.get_by_role("button", name="Cancel").click()
        assert clicked.value.status == 409
        page.unroute("**/v1/jobs")
        expect(page.get_by_role("row").filter(has_text=late["id"])).to_contain_text("done")
    assert result(http.get(f"{job}/result")) == 6


@contextmanager
def foreign_site(folder):
    """Another server on loopback, with an empty page."""
    (folder / "index.html").write_text("<title>Foreign</title>")
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.mark.parametrize("sandboxed", [False, True], ids=["its_origin", "the_origin_null"])
def test_a_foreign_page_cannot_write(browser, http, tmp_path, sandboxed):
    body = json.dumps({"a": [2], "b": [3], "store_as": "planted"})
    with foreign_site(tmp_path) as site, browser.new_page() as page:
        if sandboxed:
            (tmp_path / "index.html").write_text("<iframe sandbox=allow-scripts srcdoc=x></iframe>")
        page.goto(site)
        refused = "gemm_requests_total", "other", "403"
        before = samples(http).get(refused, 0)
        page.frames[-1].evaluate(
            """async ([url, text]) => {
              const body = new Blob([text]); // With no type, so that there is no preflight.
              await fetch(url, { method: "POST", mode: "no-cors", body }).catch(() => null);
            }""",
            [str(http.base_url.join("/v1/gemm")), body],
        )
    assert http.get("/v1/tensors/planted").status_code == 404
    assert samples(http)[refused] == before + 1


def test_a_page_that_points_its_name_at_the_server_can_neither_read_nor_delete(browser, http):
    put(http, "private", np.eye(2))
    with browser.new_page() as page:
        page.goto(str(http.base_url.copy_with(host=REBOUND_NAME, path="/healthz")))
        call = "async (method) => (await fetch('/v1/tensors/private', { method })).status"
        assert [page.evaluate(call, method) for method in ("GET", "DELETE")] == [403, 403]
    assert http.delete("/v1/tensors/private").status_code == 204


@pytest.mark.parametrize("name", [OWN_NAME, "localhost"])
def test_the_console_works_under_the_servers_names(browser, http, name):
    with visit(browser, str(http.base_url.copy_with(host=name))) as page:
        multiply(page, "1 2\n3 4")
        expect(cells(page)).to_have_text(["1", "2", "3", "4"])


def test_the_browsers_cache_keeps_the_forms_of_a_tensor_apart(page, http):
    put(http, "forms", np.array([1.0, 2.0]))
    fetch = "async (Accept) => (await fetch('v1/tensors/forms', { headers: { Accept } })).text()"
    for _ in range(2):
        assert "NUMPY" in page.evaluate(fetch, NPY)
        assert json.loads(page.evaluate(fetch, JSON))["data"] == [1, 2]
    http.delete("/v1/tensors/forms")


def test_the_console_says_where_a_made_key_is(browser, tmp_path):
    file = tmp_path / "api-key"
    with (
        serve("--data-dir", tmp_path, command=AS_IF_BEYOND_LOOPBACK) as url,
        visit(browser, url, ["401"]) as page,
    ):
        expect(page.get_by_role("dialog")).to_contain_text(str(file))
        page.get_by_label("API key").fill(file.read_text())
        page.keyboard.press("Enter")
        expect(cells(page).first).to_be_visible()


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
            go_to(page, view)
            expect(page.locator("table, .candidate, .dropzone").first).to_be_visible()
            assert page.locator("html").evaluate("page => page.scrollWidth") <= size["width"]
        expect(page.locator("body")).to_have_css("color", f"rgb({text})")
