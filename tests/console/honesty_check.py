"""What the console shows is what is so: `make test-console`."""

import io
import json
import os
import re
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.support import cells, file, go_to, multiply, visit
from tests.jobs.support import submit, submit_long, until
from tests.store.support import put
from tests.support.bodies import npy_file
from tests.support.server import serve


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def open_a(page, given):
    page.get_by_role("group", name="Operand A").locator("[type=file]").set_input_files(given)


def test_no_false_zeros_and_cells_that_leave_whole(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    multiply(page, "[[1850562.5, 0.1234567891], [1.2345678e20, -4]]")
    expect(cells(page)).to_have_text(["1850562.5", "0.123457", "1.23457e+20", "-4"])
    expected = [[1850562.5, 0.1234567891], [1.2345678e20, -4]]
    page.get_by_role("button", name="Copy cells").click()
    copied = page.evaluate("navigator.clipboard.readText()")
    assert np.loadtxt(io.StringIO(copied), delimiter="\t").tolist() == expected
    with page.expect_download() as download:
        page.get_by_role("button", name="Save .csv").click()
    assert np.loadtxt(download.value.path(), delimiter=",").tolist() == expected


def test_an_edit_during_a_run_leaves_the_result_stale(page):
    held = []
    page.route("**/v1/gemm", lambda route: held.append(route))
    with page.expect_request("**/v1/gemm"):
        multiply(page, "1 2\n3 4")
    page.get_by_label("Matrix A").fill("5 6\n7 8")
    held[0].continue_()
    expect(cells(page)).to_have_text(["1", "2", "3", "4"])
    expect(region(page, "Result")).to_contain_text("out of date")


def test_a_stored_operand_follows_its_tensor(page, http):
    put(http, "moving", np.ones((2, 4)))
    go_to(page, "Plan")
    go_to(page, "Try")
    page.get_by_label("Stored tensor for A").select_option("moving")
    page.get_by_role("button", name="Multiply").click()
    expect(cells(page)).to_have_count(10)
    put(http, "moving", np.ones((7, 4), np.float32))
    page.evaluate("dispatchEvent(new Event('focus'))")
    expect(page.get_by_role("group", name="Operand A")).to_contain_text("7 × 4 · float32")
    expect(region(page, "Result")).to_contain_text("out of date")
    http.delete("/v1/tensors/moving")
    page.get_by_role("button", name="Multiply").click()
    expect(page.locator("form")).to_contain_text("moving is no longer stored")


def test_dtype_applies_to_a_file_and_saving_it_again_is_named(page, tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((2, 4)))
    open_a(page, path)
    page.get_by_label("Dtype").select_option("float16")
    page.get_by_role("button", name="Multiply").click()
    expect(region(page, "Result")).to_contain_text("2 × 5 · float16")
    np.save(path, np.ones((3, 4)))
    os.utime(path, (1, 1))
    page.get_by_role("button", name="Multiply").click()
    expect(page.get_by_text("a.npy has been saved again")).to_be_in_viewport()


def test_the_curl_snippet_of_a_large_table_runs(page, tmp_path):
    a, text = np.random.default_rng(0).normal(size=(300, 64)), io.BytesIO()
    np.savetxt(text, a, delimiter=",")
    page.get_by_label("Matrix B").fill(json.dumps([[1]] * 64))
    open_a(page, file("a.csv", text.getvalue()))
    expect(page.get_by_role("group", name="Operand A")).to_contain_text("300 × 64")
    page.get_by_role("button", name="Multiply").click()
    expect(region(page, "Result")).to_contain_text("300 × 1")
    page.get_by_role("button", name="Copy", exact=True).click()
    (tmp_path / "call.sh").write_text(page.get_by_role("group", name="Code").inner_text())
    out = json.loads(subprocess.check_output(["bash", tmp_path / "call.sh"]))["out"]
    np.testing.assert_allclose(out["data"], a.sum(axis=1, keepdims=True), atol=1e-12)


def test_search(page):
    page.get_by_label("Operation").select_option("search")
    page.get_by_label("Metric").select_option("l2")
    page.get_by_label("Neighbours").fill("2")
    multiply(page, "[[0, 0]]", "6 8\n3 4\n0 1")
    expect(page.get_by_role("group", name="indices").locator("tbody td")).to_have_text(["2", "1"])
    expect(page.get_by_role("group", name="values").locator("tbody td")).to_have_text(["1", "5"])


def test_a_saved_chain_of_text_and_of_a_file(page, http):
    steps = [{"id": "p", "op": "softmax", "a": {"attached": "x"}}]
    http.put("/v1/chains/odds", json={"steps": steps}).raise_for_status()
    page.reload()
    page.get_by_label("Operation").select_option("chain odds")
    page.get_by_label("Matrix X").fill("[[3, 3]]")
    page.get_by_role("button", name="Run").click()
    expect(cells(page)).to_have_text(["0.5"] * 2)
    page.locator("[type=file]").set_input_files(file("x.npy", npy_file(np.ones((1, 4)))))
    expect(page.get_by_role("group", name="Operand X")).to_contain_text("1 × 4")
    page.get_by_role("button", name="Run").click()
    expect(cells(page)).to_have_text(["0.25"] * 4)
    http.delete("/v1/chains/odds")


def test_a_plans_address_restores_its_form(page):
    go_to(page, "Plan")
    page.get_by_label("Shape of A").fill("2 x 9 x 9 x 3")
    page.get_by_label("Shape of B").fill("3 x 3 x 3 x 8")
    page.get_by_label("Convolution").check()
    page.get_by_label("stride").fill("2, 2")
    page.get_by_label("Activation", exact=True).select_option("leaky_relu")
    with page.expect_request(lambda x: '"a":0.25' in (x.post_data or "")):
        page.get_by_label("Activation’s a").fill("0.25")
    page.reload()
    expect(page.get_by_text("gives 2 × 4 × 4 × 8")).to_be_visible()
    expect(page.get_by_label("Activation’s a")).to_have_value("0.25")


def test_a_plans_terms_and_layout_are_the_servers(page, http):
    go_to(page, "Plan")
    page.get_by_label("Shape of A").fill("8 x 32")
    page.get_by_label("Shape of B").fill("32 x 16")
    expect(page.get_by_text("gives 8 × 16")).to_be_visible()
    shapes = {"a": [8, 32], "b": [32, 16]}
    request = {name: {"dtype": "float32", "shape": shape} for name, shape in shapes.items()}
    candidates = http.post("/v1/gemm/estimate", json=request).json()["candidates"]
    plans = [each for each in candidates if "terms" in each]
    assert {str(each["packed"] and list(each["packed"])) for each in plans} == {
        "None", "{}", "['b']", "['a', 'b']",
    }  # fmt: skip
    for place, plan in enumerate(plans):
        page.locator(".candidate input").nth(place).check()
        names = [name.upper() for name in plan["packed"] or ()]
        expect(region(page, "Packed layout").locator("h3")).to_have_text(names)
    expect(page.get_by_label("Cycles of the selected")).to_contain_text(re.compile(r"mac\d"))


@pytest.mark.parametrize("shape", ["1,100 x 384", "1,100, 384"])
def test_thousands_are_not_an_axis(page, shape):
    go_to(page, "Plan")
    page.get_by_label("Shape of A").fill(shape)
    expect(page.locator("form")).to_contain_text("“1,100” is not the length of an axis")


def test_a_server_that_is_away_or_hung_is_shown_as_such(browser, http, size):
    with visit(browser, str(http.base_url), ["ERR_"], viewport=size) as page:
        expect(cells(page).first).to_be_visible()
        page.route("**/validate", lambda route: route.abort())
        go_to(page, "Plan")
        expect(region(page, "Request")).to_contain_text("no answer")
        go_to(page, "Live")
        chart = region(page, "Requests").locator("path")
        expect(chart).to_have_attribute("d", re.compile("L"))
        held = []
        page.route("**/metrics", lambda route: held.append(route))
        expect(page.get_by_role("alert")).to_contain_text("did not answer")
        expect(region(page, "Requests").locator("output")).to_have_css("opacity", "0.45")
        page.unroute("**/metrics")
        expect(chart).to_have_attribute("d", re.compile("L.*M"))


def test_live_follows_a_long_job_behind_many(page, http):
    jobs = [submit_long(http)] + [submit(http, json={"a": [2], "b": [3]}) for _ in range(104)]
    try:
        go_to(page, "Live")
        running = page.get_by_role("row").filter(has_text="running")
        running.get_by_role("button", name="Cancel").focus()
        expect(region(page, "Jobs")).to_contain_text("Not shown: 95 queued jobs")
        expect(region(page, "Queue")).to_contain_text("105 ·")
        expect(region(page, "Throughput")).to_contain_text(re.compile("[MGT]op/s"))
        http.post(f"{jobs[-1]}/cancel")
        expect(region(page, "Queue")).to_contain_text("104 ·")
        expect(running.get_by_role("button", name="Cancel")).to_be_focused()
        listing = page.get_by_role("group", name="Jobs")
        assert listing.evaluate("x => x.scrollWidth <= x.clientWidth")
        refusals = region(page, "Refusals and errors").locator("output")
        expect(refusals).to_have_text("0/s")
        until(lambda: http.post("/v1/gemm", json={"a": [1]}) and refusals.inner_text() != "0/s", 15)
    finally:
        for job in reversed(jobs):
            http.delete(job)


def test_a_dismissed_key_dialog_stays_closed(browser, size):
    with (
        serve(env={"GEMM_API_KEY": "key"}) as url,
        visit(browser, url, ["401"], viewport=size) as page,
    ):
        page.get_by_label("API key").fill("key")
        page.keyboard.press("Enter")
        go_to(page, "Live")
        page.evaluate("sessionStorage.clear()")
        page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
        for _ in range(2):
            page.wait_for_event("response", lambda reply: reply.url.endswith("metrics"))
        expect(page.get_by_role("dialog")).to_have_count(0)
        page.get_by_role("button", name="Enter the key").click()
        expect(page.get_by_label("API key")).to_be_focused()


def test_a_name_in_another_script_is_asked_for_and_a_newer_tensor_is_kept(browser, http, size):
    with visit(browser, str(http.base_url), ["412"], viewport=size) as page:
        go_to(page, "Tensors")
        page.locator("[type=file]").set_input_files(file("веса.npy", npy_file(np.eye(2))))
        page.get_by_role("dialog").get_by_label("Name", exact=True).fill("weights")
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Delete weights").click()
        put(http, "weights", np.eye(3))
        page.get_by_role("dialog").get_by_role("button", name="Delete").click()
        expect(page.get_by_role("alert")).to_contain_text("weights has changed since it was listed")
    assert http.delete("/v1/tensors/weights").status_code == 204


def test_a_full_store_is_explained_in_users_units(browser, size):
    with (
        serve(env={"GEMM_MAX_STORE_BYTES": 4096}) as url,
        visit(browser, url, ["507"], viewport=size) as page,
    ):
        go_to(page, "Tensors")
        page.locator("[type=file]").set_input_files(file("w.npy", npy_file(np.eye(64))))
        expect(region(page, "Upload")).to_contain_text("no room for 32.1 KiB")


def test_the_reference_links_back(browser, http, size):
    with browser.new_page(viewport=size) as page:
        page.goto(str(http.base_url.join("/docs")))
        link = page.get_by_role("link", name="console")
        assert link.evaluate("x => x.href") == str(http.base_url.join("/"))
