"""`gemm load`, against the real server and against mocks whose behaviour is known."""

import itertools
import json
import math
import re
import threading
import time
from pathlib import Path

import pytest
from gemm_client._load import page
from gemm_client._load.generator import OK, Sample, Settings, Share, Stage
from gemm_client._load.summary import Report, summarize
from gemm_client._load.workload import Workload, read_mix

from tests.client.mock import mock, problem, product

SETTINGS = Settings("http://example", (Workload.parse("10x10x5"),), None, 10, 0, 60, 2)


def percentile(values, mark):
    return sorted(values)[math.ceil(len(values) * mark / 100) - 1]


def load(command, url, options, status=0):
    line = f"load --shape 4x4x4 --warmup 0 --processes 2 --json {options}"
    [stage] = json.loads(command(line, url, status).stdout)["stages"]
    return stage


def test_both_loops_and_a_mix_on_the_real_server(command, url):
    Path("mix.txt").write_text("8x8x300:bfloat16:3\n5x6x7:uint8\n")
    options = "--concurrency 1,3 --rate 50 --seconds 0.6 --warmup 0.1 -o r.json -o r.html"
    tables = command(f"load --shape 16x16x16 --mix mix.txt {options}", url).stdout
    stages = json.loads(Path("r.json").read_text())["stages"]
    assert [each["name"] for each in stages] == ["1 at once", "3 at once", "50/s"]
    assert stages[2]["requests"] == 30
    for each in stages:
        assert each["name"] in tables
        assert each["checked"] > 0
        assert not each["errors"]
        assert 0 < each["mean_ms"]["compute"] < each["mean_ms"]["total"]
        assert sum(shape["requests"] for shape in each["shapes"]) == each["requests"]
    html = Path("r.html").read_text()
    assert html.count("<svg") == 4
    assert not re.search(r"src=|href=|url\(|@import|<script", html)


@pytest.mark.parametrize("connections", [1, 64])
def test_an_open_loop_charges_a_stall_to_every_request_that_it_delays(command, connections):
    """With one connection, timing from the send would show just one slow request."""
    rate, count, stall = 25, 100, 1.5
    turn, order, arrivals, answers = threading.Lock(), itertools.count(), [], []

    def answer(body):
        arrivals.append(time.perf_counter())
        with turn:
            time.sleep(stall if next(order) == 25 else 0.005)
            answers.append(time.perf_counter())
        return product(body)

    with mock(answer) as url:
        options = f"--rate {rate} --seconds {count / rate} --connections {connections}"
        stage = load(command, url, options)
    # No request arrives before it is due, so the promptest one shows when the schedule began.
    origin = min(at - index / rate for index, at in enumerate(sorted(arrivals)))
    truth = [1000 * (at - origin - index / rate) for index, at in enumerate(answers)]
    assert stage["requests"] == len(truth) == count
    assert percentile(truth, 95) > 1200
    for mark in (50, 95, 99):
        assert stage["latency_ms"][f"p{mark}"] == pytest.approx(percentile(truth, mark), abs=150)
    if connections == 1:
        assert any("left late" in each for each in stage["warnings"])


def test_a_closed_loop_reports_the_delays_that_the_mock_made(command):
    order, spans = itertools.count(), []

    def answer(body):
        start, index = time.perf_counter(), next(order)
        time.sleep(1 if index == 5 else 0.3 if index % 10 == 0 else 0.02)
        spans.append(1000 * (time.perf_counter() - start))
        return product(body)

    with mock(answer) as url:
        stage = load(command, url, "--concurrency 3 --seconds 2")
    assert stage["requests"] == len(spans)
    for name, mark in {"p50": 50, "p95": 95, "p99": 99, "max": 100}.items():
        assert 0 <= stage["latency_ms"][name] - percentile(spans, mark) < 150
    assert stage["mean_ms"]["compute"] == pytest.approx(2)


def test_errors_are_counted_by_status_and_not_retried(command):
    replies = itertools.cycle([problem(429, retry_after="0"), problem(500), None, None])
    with mock(lambda body: next(replies) or product(body)) as url:
        stage = load(command, url, "--rate 20 --seconds 1 --connections 1", status=1)
    assert (stage["requests"], stage["errors"]) == (20, {"429": 5, "500": 5})


def test_wrong_answers_are_noticed(command):
    with mock(lambda body: product(body, error=1)) as url:
        stage = load(command, url, "--seconds 0.3", status=1)
    assert stage["errors"] == {"wrong answer": stage["checked"]}


def test_a_backlog_is_abandoned_and_owned_up_to(command):
    with mock(lambda body: time.sleep(0.3) or product(body)) as url:
        stage = load(command, url, "--rate 100 --seconds 0.5 --connections 1", status=1)
    assert stage["requests"] == 50
    assert stage["errors"]["unsent"] >= 41
    assert any("never sent" in each for each in stage["warnings"])


def test_figures_of_known_samples():
    samples = [Sample(0, 1, 1, 1 + ms / 1000, OK, False, (0,) * 4) for ms in range(1, 201)]
    shares = [Share(samples[::2], 0.1), Share([*samples[1::2], Sample(0, 1, 1, 9, "503")], 0.1)]
    report = summarize(SETTINGS, Stage(2), shares)
    assert report.latency_ms == pytest.approx({"p50": 100, "p95": 190, "p99": 198, "max": 200})
    assert (report.requests_per_second, report.errors) == (20, {"503": 1})
    assert report.gflops == pytest.approx(20 * 1000 / 1e9)
    assert not report.warnings
    [warning] = summarize(SETTINGS, Stage(2), [Share(samples, 0.95)]).warnings
    assert "bottleneck" in warning


def test_a_page_with_no_successes_and_a_strange_url():
    stage = summarize(SETTINGS, Stage(1), [Share([Sample(0, 1, 1, 2, "503")], 0.1)])
    html = page.render(Report("http://example/<b>$x", "today", 10, 0, [stage]))
    assert "&lt;b&gt;$x" in html
    assert "503: 1" in html


def test_a_mix_as_an_editor_saves_it(tmp_path):
    path = tmp_path / "mix.txt"
    path.write_text("\ufeff# ours\r\n\r\n1 X 2 × 3 : INT8 : 0.5 # rare\r\n4x5x6:2", "utf-8")
    assert read_mix(path) == [Workload(1, 2, 3, "int8", 0.5), Workload(4, 5, 6, "float32", 2)]
