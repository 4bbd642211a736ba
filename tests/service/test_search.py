"""`search` through the service: its forms, its refusals, merging, and what an edit keeps."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
from gemm_client import Client, InvalidRequestError, Step, Tensor

from tests.support.bodies import refusal
from tests.support.harness import tensors
from tests.support.neighbours import assert_neighbours
from tests.support.server import samples, serve

QUERIES, ROWS = tensors(a=(80, 48), b=(30_000, 48)).values()
TABLE = Tensor("search.table")


@pytest.fixture(scope="module")
def client(url):
    with Client(url) as own:
        own.put(TABLE.name, ROWS)
        yield own
        own.delete_all("search.")


def test_json_has_bare_filters_and_pads_with_infinity(http):
    request = {"a": [0, 0], "b": [[3, 4], [0, 1], [0, 0]], "metric": "l2", "k": 3}
    for filters in ({"only": [1, 0]}, {"only": [True, True]}, {"skip": 2}):
        reply = http.post("/v1/search", json=request | filters).json()
        assert (reply["values"]["data"], reply["indices"]["data"]) == (
            [1, 5, "Infinity"],
            [1, 0, -1],
        )


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"a": [1, 2, 3]}, "shape.k.mismatch"),
        ({"b": [1, 2]}, "b.rank"),
        ({"k": 0}, "field.value"),
        ({"metric": "euclid"}, "field.value"),
        ({"only": [0.5]}, "field.value"),
        ({"only": {"dtype": "float32", "data": [0]}}, "search.filter.dtype"),
        ({"only": [[0], [1]]}, "search.filter.shape"),
        ({"skip": [True, False, True]}, "search.filter.shape"),
        ({"only": [2]}, "search.filter.range"),
        ({"b": {"dtype": "int32", "data": [[1, 2]]}}, "search.dtype"),
    ],
)
def test_refusals(http, fields, code):
    request = {"a": [1, 2], "b": [[1, 2], [3, 4]]} | fields
    assert refusal(http.post("/v1/search", json=request), 422)["code"] == code


def test_the_planner_screens_a_stored_table_but_not_a_short_list(client):
    assert client.run("search", QUERIES, TABLE, engine="cpu").kernel == "screened"
    assert client.run("search", QUERIES[0], TABLE, engine="cpu", only={5, 9}).kernel == "scan"


def test_searches_merge_whatever_their_filters_and_k(client):
    client.put("search.odd", odd := np.arange(20_000) % 2 == 1)
    options = [
        {"k": 3}, {"k": 9, "threshold": 8.5}, {"only": odd}, {"skip": np.arange(29_990)},
        {"only": np.arange(5000), "skip": odd, "k": 1}, {"skip": np.int64([30_000])},
    ]  # fmt: skip

    def call(place):
        own, query = options[place % len(options)], QUERIES[place % 39 :][:20]
        sent = {x: Tensor("search.odd") if y is odd else y for x, y in own.items()}
        if own is options[-1]:
            with pytest.raises(InvalidRequestError, match="skip holds 30000"):
                client.run("search", query, TABLE, engine="cpu", **sent)
            return None
        return client.run("search", query, TABLE, engine="cpu", **sent), query, own

    with ThreadPoolExecutor(12) as threads:
        places = [place for place in range(240) if place % 6 < 5 or place < 60]
        answers = [*filter(None, threads.map(call, places))]
    merged = [each for each in answers if each[0].merged > 1]
    assert {id(own) for *_, own in merged} == {*map(id, options[:-1])}
    for result, query, own in [*answers[:10], *{id(x[2]): x for x in merged}.values()]:
        assert_neighbours(result.outputs, query, ROWS, **own)


@pytest.mark.parametrize("engine", ["cpu", pytest.param("opencl", marks=pytest.mark.opencl)])
def test_an_edit_leaves_the_prepared_forms_of_the_table(client, http, engine):
    table, rows = Tensor("search.edited"), ROWS.copy()
    client.put(table.name, rows)
    for turn in range(3):
        before = samples(http)["gemm_prepared_bytes", engine]
        found = client.run("search", QUERIES, table, engine=engine, k=2).outputs
        best = client.top_k(QUERIES, table, 1, transpose_b=True, engine=engine)[1]
        assert (best == found["indices"][:, :1]).all()
        added = samples(http)["gemm_prepared_bytes", engine] - before
        assert added < rows.nbytes / 20 if turn else added > rows.nbytes / 4
        gone = np.setdiff1d(found["indices"][:, 0], [7])
        client.update(table.name, [7], 9 * QUERIES[turn][None], delete=gone)
        assert not {*gone} & {*client.search(QUERIES, table, engine=engine)[1].ravel()}
        assert client.search(QUERIES[turn], table, 1, engine=engine)[1] == [7]


@pytest.mark.opencl
def test_a_device_with_room_for_the_screen_alone_serves_an_edited_table(http):
    def shelf(of):
        engines = of.get("/v1/engines").json()["engines"]
        return next(x["shelf"] for x in engines if x["name"] == "opencl")

    share = 0.75 * (ROWS.nbytes * 0.6) / shelf(http)["limit"]
    with serve("--max-device-prepared-share", share) as url, Client(url) as client:
        client.put(TABLE.name, ROWS)
        rows, best = ROWS.copy(), int(np.argmax(ROWS @ QUERIES[0]))
        rows[7] = 3 * QUERIES[1]
        client.update(TABLE.name, [7], rows[7:8], delete=[best])
        for _ in range(3):
            values, indices = client.search(QUERIES[:2], TABLE, engine="opencl")
            found = {"values": values, "indices": indices}
            assert_neighbours(found, QUERIES[:2], rows, deleted=[best])
        with httpx.Client(base_url=url, trust_env=False) as own:
            assert ROWS.nbytes / 4 < shelf(own)["held"] < ROWS.nbytes / 2


def test_one_search_reranks_anothers_rows(client):
    rough = Step("rough", "search", QUERIES[:3, :8], ROWS[:, :8], k=50, threshold=2.5)
    fine = Step("fine", "search", QUERIES[:3], TABLE, only=rough.indices, metric="cosine")
    outputs = client.chain(rough, fine, outputs=["rough.indices", "fine"]).outputs
    results = {name: outputs[f"fine.{name}"] for name in ("values", "indices")}
    assert_neighbours(results, QUERIES[:3], ROWS, metric="cosine", only=outputs["rough.indices"])


def test_it_is_a_model_of_v2(client, http):
    assert [x["name"] for x in http.get("/v2/models/search").json()["outputs"]] == [
        "values",
        "indices",
    ]
    inputs = [
        {"name": "a", "datatype": "FP32", "shape": [48], "data": ROWS[1].tolist()},
        {"name": "skip", "datatype": "BOOL", "shape": [2], "data": [True, False]},
    ]
    request = json.dumps({"b": {"tensor": TABLE.name}, "k": 1, "metric": "l2"})
    reply = http.post(
        "/v2/models/search/infer", json={"inputs": inputs, "parameters": {"request": request}}
    )
    assert [x["data"] for x in reply.json()["outputs"]] == [[0], [1]]
