"""A request sees an import whole or not at all."""

import json
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from service.errors import HttpError
from service.settings import Settings
from service.store import manifest
from service.store.folder import Folder
from service.store.snapshot import Snapshot
from service.store.store import UNCONDITIONAL, Store
from tests.jobs.support import finished, submit
from tests.store.support import put, storing
from tests.support.bodies import refusal, safetensors_file
from tests.support.server import command_after

# For as many lookups as the file `imports` says, the next value is imported right after each.
INTERRUPTED = """
    import contextlib, numpy
    from service.store import durable
    from service.store.elements import Spec
    from service.store.store import UNCONDITIONAL, Store

    def get(store, *arguments, get=Store.get):
        tensor, folder = get(store, *arguments), store.settings.data_folder
        with contextlib.suppress(BlockingIOError, FileNotFoundError):
            with durable.locked(folder / "tensors" / ".lock", wait=False):
                left = int((folder / "imports").read_text())
            if left:
                (folder / "imports").write_text(str(left - 1))
                other, specs = Store(store.settings), dict.fromkeys("xy", Spec("float64", (1, 1)))
                with contextlib.closing(other.begin_put(specs, UNCONDITIONAL)) as stage:
                    stage.write_array(numpy.full(2, float(left + 1)))
                    other.put(stage, UNCONDITIONAL)
        return tensor

    Store.get = get
"""
X, Y = {"tensor": "x"}, {"tensor": "y"}
DIFFERENCE = {"a": [[1]], "b": X, "c": Y, "beta": -1}
STEPS = [
    {"id": "first", "op": "mul", "a": [[1]], "b": X},
    {"id": "out", "op": "gemm", "a": [[1]], "b": {"step": "first"}, "c": Y, "beta": -1},
]
INFERENCE = {
    "inputs": [{"name": "a", "datatype": "FP64", "shape": [1, 1], "data": [1]}],
    "parameters": {"request": json.dumps({"c": Y, "beta": -1})},
}
DIFFERENCES = {
    "operation": lambda http: http.post("/v1/gemm", json=DIFFERENCE).json()["out"],
    "chain": lambda http: http.post("/v1/chain", json={"steps": STEPS}).json()["out"],
    "inference": lambda http: http.post("/v2/models/x/infer", json=INFERENCE).json()["outputs"][0],
    "job": lambda http: finished(http, submit(http, json=DIFFERENCE)).json()["out"],
}


def load(http, names, value):
    file = safetensors_file({name: np.full((1, 1), float(value)) for name in names})
    http.post("/v1/tensors", content=file).raise_for_status()


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    with storing(folder, command=command_after(INTERRUPTED)) as http:
        yield http, folder / "imports"


@pytest.mark.parametrize("count", [1, 2, 3, 1000])
@pytest.mark.parametrize("kind", DIFFERENCES)
def test_imports_between_the_lookups_of_one_request(interrupted, kind, count):
    http, imports = interrupted
    load(http, "xy", 1)
    imports.write_text(str(count))
    assert np.ravel(DIFFERENCES[kind](http)["data"]).tolist() == [0]
    assert int(imports.read_text()) < count


def test_a_chain_through_32_tensors_that_are_imported_in_turn(http):
    names, stop = [f"turn{number}" for number in range(32)], threading.Event()
    inputs = [[[1]], *({"step": name} for name in names)]
    steps = [
        {"id": name, "op": "gemm", "a": a, "b": {"tensor": name}}
        for name, a in zip(names, inputs, strict=False)
    ]

    def multiply():
        seen = set()
        while not stop.is_set():
            seen.add(http.post("/v1/chain", json={"steps": steps}).json()[names[-1]]["data"][0][0])
        return seen

    load(http, names, 1)
    http.post("/v1/chain", json={"steps": steps}).raise_for_status()
    with ThreadPoolExecutor(1) as threads:
        products = threads.submit(multiply)
        try:
            for turn in range(30):
                load(http, names, 2 - turn % 2)
        finally:
            stop.set()
    assert products.result() == {1, 2**32}


def test_a_missing_tensor_is_blamed_on_its_own_field(http):
    put(http, "present", np.ones((1, 1)))
    document = {"a": {"tensor": "present"}, "b": {"tensor": "absent"}}
    assert refusal(http.post("/v1/gemm", json=document), 404)["field"] == "b.tensor"


def test_a_request_that_meets_no_write_reads_each_manifest_once(tmp_path, monkeypatch):
    store, reads = Store(Settings(data_dir=tmp_path)), []
    for name in "abc":
        store.put_array(name, np.ones(2))
        store.get(name).verify()
    monkeypatch.setattr(Folder, "text", lambda *x, text=Folder.text: reads.append(x[1]) or text(*x))
    snapshot = Snapshot(store)
    for name in "abcab":
        snapshot.get(name)
    assert (snapshot.is_settled, reads) == (True, list("abc"))


def replace_by_linked_copy(folder):
    """As a restored backup might: the same segments, in other folders."""
    shutil.copytree(folder, copy := folder.with_name("copy"), copy_function=os.link)
    folder.rename(folder.with_name("old"))
    copy.rename(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="only inotify spares the lookups")
@pytest.mark.parametrize("change", ["put", "delete", "truncate", "manifest", "restore"])
def test_lookups_are_spared_until_anything_changes(tmp_path, monkeypatch, change):
    store, other = (Store(Settings(data_dir=tmp_path / "data")) for _ in range(2))
    other.put_array("w", np.ones(2))
    reads, text = [], Folder.text
    monkeypatch.setattr(Folder, "text", lambda *x: reads.append(x[1]) or text(*x))

    def settle():
        for _ in range(4):
            reads.clear()
            Snapshot(store).get("w").verify()
        assert not reads

    settle()
    (segment,) = (home := store.folder.home("w")).glob("*.segment")
    if change == "restore":
        replace_by_linked_copy(tmp_path / "data")
        settle()
    if change in ("put", "restore"):
        other.put_array("w", np.zeros(2))
        assert not Snapshot(store).get("w").stored.joined().any()
        return
    if change == "delete":
        other.delete("w", UNCONDITIONAL)
    elif change == "truncate":  # By way of a link, of which its folder hears nothing.
        os.link(segment, link := tmp_path / "link")
        settle()
        os.truncate(link, 3)
    else:
        (home / manifest.FILE).write_bytes(b"{")
    with pytest.raises(HttpError) as caught:
        Snapshot(store).get("w")
    assert caught.value.code == ("tensor.unknown" if change == "delete" else "tensor.damaged")
