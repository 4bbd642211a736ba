"""Bad input gets a problem that names the field, what was seen and what would be right."""

import json
import pickle
import sys

import numpy as np
import pytest

from tests.support.bodies import (
    MULTIPART,
    SAFETENSORS,
    described,
    npy_file,
    post,
    raw,
    raw_safetensors,
    refusal,
    safetensors_file,
)

ONE = np.ones((1, 1), np.float32)
NPY = npy_file(ONE)
BYTE = {"dtype": "uint8", "data": [[1]]}
GOOD = {"gemm": {"a": [[1]], "b": [[1]]}, "gemmlowp": {"a": BYTE, "b": BYTE}}
STAGE = "gemm_info.output_stage"
FALSE_ONLY = [
    "is_a_reshaped",
    "is_b_reshaped",
    "fixed_format",
    "has_pad_y",
    "retain_internal_weights",
]


def stage(**fields):
    return {"gemm_info": {"output_stage": fields}}


def data(dtype, values, **more):
    return {"a": {"dtype": dtype, "data": values, **more}}


# fmt: off
BROKEN_RULES = [
    ("gemm", {"alhpa": 2}, "field.unknown", "alhpa", "did you mean alpha?"),
    ("gemm", {"Bias": [1]}, "field.unknown", "Bias", "did you mean bias?"),
    ("gemm", {"transpose_b": True}, "field.unknown", "transpose_b", "gemm_info.transpose_b?"),
    ("gemm", {"gemm_info": {"transposeB": True}}, "field.unknown", "gemm_info.transposeB", "_b?"),
    ("gemm", {"trans_b": True}, "field.unknown", "trans_b", "gemm_info.transpose_b?"),
    *(("gemm", {"gemm_info": {flag: True}}, "field.value", f"gemm_info.{flag}", "only false")
      for flag in FALSE_ONLY),
    ("gemm", {"repeat": 2}, "field.unknown", "repeat", "not a known field"),
    ("gemm", {"b": {"file": "w"}}, "field.unknown", "b.file", "dtype, shape or data"),
    ("gemm", {"alpha": "two"}, "field.value", "alpha", "'two'"),
    ("gemm", {"alpha": True}, "field.value", "alpha", "is true"),
    ("gemm", {"alpha": [1]}, "field.value", "alpha[1]", "[1]"),
    ("gemm", {"alpha": float("nan")}, "field.value", "alpha", "finite"),
    ("gemm", {"timeout_ms": float("nan")}, "field.value", "timeout_ms", "nan"),
    ("gemm", {"gemm_info": []}, "field.value", "gemm_info", "an object"),
    ("gemm", {"gemm_info": {"activation": "rleu"}}, "field.value",
     "gemm_info.activation.function", "'relu'"),
    ("gemm", {"kernel": {"lhs_info": {}}}, "field.missing", "kernel.name", "missing"),
    ("gemm", {"engine": "tpu\r\n\ud7ff"}, "engine.unavailable", "engine", "cpu"),
    ("gemm", {"engine": "\ud800"}, "field.value", "engine", "ud800"),
    ("gemm", {"c": None}, "field.value", "c", "null"),
    ("gemm", {"a": [[1, 2], [3]]}, "field.value", "a", "a[1] has length 1 but a[0] has length 2"),
    ("gemm", {"a": [[1, 2], 3]}, "field.value", "a", "a[1] is 3"),
    ("gemm", {"a": [[1, [2]]]}, "field.value", "a", "a[0][1] is [2]"),
    ("gemm", {"a": [[1, 2], [None, 4]]}, "field.value", "a", "a[1][0] is null"),
    ("gemm", {"a": [[1, True]]}, "field.value", "a", "a[0][1] is true"),
    ("gemm", {"a": [["1,5"]]}, "field.value", "a", "'1,5'"),
    ("gemm", {"a": [[10**400]]}, "field.value", "a", "float64 takes"),
    ("gemm", {"a": [0] * 70_000 + ["x"]}, "field.value", "a", "a[70000]"),
    ("gemm", {"a": json.loads("[" * 30 + "]" * 30)}, "shape.too_large", "a", "8 axes"),
    ("gemm", {"a": [[1, 2]]}, "shape.k.mismatch", "b", "2"),
    ("gemm", {"a": {"attached": "x"}}, "field.missing", "a.attached", "'x'"),
    ("gemm", {"a": {"dtype": "float32"}}, "field.missing", "a.data", "needs data"),
    ("gemm", data("float", [[1]]), "field.value", "a.dtype", "'float32'"),
    ("gemm", data("float16", [[70000]]), "field.value", "a.data", "65504"),
    ("gemm", data("float32", [1, 2], shape=[1, 3]), "field.value", "a.data", "3 values"),
    ("gemm", data("float32", [[1, 2]], shape=[2, 1]), "field.value", "a.data", "[1, 2]"),
    ("gemm", data("float32", [], shape=[0, 2**40, 2**40]), "shape.too_large", "a.data", "shape"),
    ("gemm", data("float32", [1], shape=[-1]), "field.value", "a.shape[0]", "-1"),
    ("gemm", data("complex64", [[1, 2, 3]]), "field.value", "a.data", "[re, im]"),
    ("gemmlowp", {"a": [[1]]}, "lowp.a.dtype", "a", '"dtype": "uint8"'),
    ("gemmlowp", data("uint8", [[256]]), "field.value", "a.data", "0 to 255"),
    ("gemmlowp", data("uint8", [[-1]]), "field.value", "a.data", "is -1"),
    ("gemmlowp", data("int8", [[1.5]]), "field.value", "a.data", "whole numbers"),
    ("gemmlowp", {"bias": [2**31]}, "field.value", "bias", "int32"),
    ("gemmlowp", {"a_zero_point": [0, "x"]}, "field.value", "a_zero_point[1]", "'x'"),
    ("gemmlowp", {"a_zero_point": {"dtype": "float32", "data": [1]}}, "field.value",
     "a_zero_point", "integers"),
    ("gemmlowp", stage(dtype="uint8"), "field.missing", f"{STAGE}.type", "needs a type"),
    ("gemmlowp", stage(type="fixed"), "field.value", f"{STAGE}.type", "'fixed_point'"),
    ("gemmlowp", stage(type="integer", dtype="int8"), "field.missing", f"{STAGE}.multiplier", ""),
    ("gemmlowp", stage(type="float", dtype="int8", real_multiplier=1, zeropoint=0),
     "field.unknown", f"{STAGE}.zeropoint", "zero_point?"),
]
# fmt: on


@pytest.mark.parametrize(
    ("op", "change", "code", "field", "words"), BROKEN_RULES, ids=[row[3] for row in BROKEN_RULES]
)
def test_a_broken_rule(http, op, change, code, field, words):
    body = json.dumps(GOOD[op] | change)
    reply = http.post(f"/v1/{op}", content=body)
    violation = refusal(reply, 422)
    assert (violation["code"], violation["field"]) == (code, field)
    assert words in violation["message"]
    verdict = http.post(f"/v1/{op}/validate", content=body).json()
    assert (verdict["valid"], verdict["violations"]) == (False, reply.json()["violations"])


@pytest.mark.parametrize("once", [False, True])
def test_acls_flags_that_ask_for_what_is_done_anyway(http, once):
    flags = dict.fromkeys(FALSE_ONLY, False) | {"reshape_b_only_on_first_run": once}
    reply = http.post("/v1/gemm", json={"a": [[1, 2]], "b": [[3], [4]], "gemm_info": flags})
    assert reply.json()["out"]["data"] == [[11]]


def test_all_violations_are_listed_with_the_deciding_one_first(http):
    reply = http.post("/v1/gemm", json={"a": [None], "alpha": "x", "betta": 1})
    assert [(each["code"], each["field"]) for each in reply.json()["violations"]] == [
        ("field.unknown", "betta"),
        ("field.missing", "b"),
        ("field.value", "a"),
        ("field.value", "alpha"),
    ]


def test_a_problem_stays_short(http):
    document = {f"{index}{'x' * 2000}": "y" * 2000 for index in range(500)}
    reply = http.post("/v1/gemm", json=GOOD["gemm"] | document)
    assert refusal(reply, 422)["code"] == "field.unknown"
    assert len(reply.content) < 10_000


def test_true_is_refused_though_one_is_remembered(http):
    assert http.post("/v1/gemm", json=GOOD["gemm"] | {"beta": 1}).status_code == 200
    assert http.post("/v1/gemm", json=GOOD["gemm"] | {"beta": True}).status_code == 422


def test_a_description_cannot_be_run(http):
    reply = http.post("/v1/gemm", json={"a": described("float32", 1, 1), "b": [[1]]})
    assert refusal(reply, 422)["field"] == "a.data"
    assert "estimate" in reply.json()["detail"]


@pytest.mark.parametrize("form", [MULTIPART, SAFETENSORS])
@pytest.mark.parametrize(
    ("arrays", "document", "code", "words"),
    [
        ({"a": ONE, "b": ONE, "bais": ONE}, None, "field.unknown", "did you mean bias?"),
        ({"a": ONE, "b": ONE}, {"a": [[2]]}, "field.unknown", "the document gives it too"),
        ({"a": ONE}, None, "field.missing", "needs b"),
        (
            {"a": ONE},
            {"a": {"attached": "a", "dtype": "int8"}, "b": 1},
            "field.value",
            "text table",
        ),
    ],
)
def test_wrong_attachments(http, form, arrays, document, code, words):
    violation = refusal(post(http, "/v1/gemm", form, arrays, document), 422)
    assert violation["code"] == code
    assert words in violation["message"]


def parts(a, *more):
    return {"files": [("a", a), ("b", NPY), *more]}


def tensors(body):
    return raw(body, SAFETENSORS)


def entry(**change):
    header = {"a": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | change}
    return tensors(raw_safetensors(header, bytes(4)))


UNREADABLE = {
    "empty": (raw(b""), "not valid JSON"),
    "cut JSON": (raw(b'{"a": [[1],\n [2'), "line 2"),
    "trailing comma": (raw(b'{"a": [1, 2,], "b": 1}'), "not valid JSON"),
    "long, with a trailing comma": (raw(b'{"a": [' + b"1" * 5 + b" " * 10**6 + b",]}"), "JSON"),
    "bad UTF-8": (raw(b'{"engine": "\xff"}'), "0xff"),
    "deep nesting": (raw(b"[" * 100_000), "too deeply"),
    "endless integer": (raw(b'{"a": ' + b"1" * 5000 + b"}"), "digits"),
    "no boundary": (raw(b"x", MULTIPART), "boundary"),
    "bad part header": (raw(b"--x\r\n{}\r\n", f"{MULTIPART}; boundary=x"), "damaged"),
    "cut multipart": (raw(b"--x\r\nA: b\r\n\r\nabc", f"{MULTIPART}; boundary=x"), "closing"),
    "nameless part": (raw(b"--x\r\nA: b\r\n\r\nc\r\n--x--", f"{MULTIPART}; boundary=x"), "no name"),
    "repeated part": (parts(NPY, ("a", NPY)), "two parts are named a"),
    "many parts": (parts(NPY, *((str(index), NPY) for index in range(70))), "64 parts"),
    "a path, for want of @": (parts((None, "a.npy")), "begins with b'a.npy'"),
    "empty file": (parts(b""), "not a .npy file"),
    "cut npy": (parts(NPY[:-1]), "4 bytes, but has 3"),
    "long npy": (parts(NPY + b"x"), "4 bytes, but has 5"),
    "cut npy header": (parts(NPY[:40]), "header of a is damaged"),
    "pickle": (parts(pickle.dumps(ONE)), "not a .npy file"),
    "object array": (parts(npy_file(np.array([None]))), "holds object"),
    "strings": (parts(npy_file(np.array(["1"]))), "not a number"),
    "npy as safetensors": (tensors(NPY), "is not safetensors"),
    "empty safetensors": (tensors(b""), "cut short"),
    "cut safetensors": (tensors(safetensors_file({"a": ONE})[:-1]), "4 bytes, but 3"),
    "header of a list": (tensors(raw_safetensors([])), "must be an object"),
    "request as object": (tensors(raw_safetensors({"__metadata__": {"request": {}}})), "a string"),
    "metadata as number": (tensors(raw_safetensors({"__metadata__": 3})), "__metadata__ is 3"),
    "unknown dtype": (entry(dtype="float32"), "'F32'"),
    "wrong offsets": (entry(shape=[2]), "[0, 8]"),
    "negative extent": (entry(shape=[-1]), "a.shape.0 is -1"),
}


def test_a_field_that_only_some_versions_of_python_find_too_deep(http):
    reply = http.post("/v1/gemm", **raw(b'{"alpha": ' + b"[" * 1020 + b"]" * 1020 + b"}"))
    if sys.version_info < (3, 12):
        assert "too deeply" in refusal(reply, 400)["message"]
    else:
        assert refusal(reply, 422)


@pytest.mark.parametrize("path", ["/v1/gemm", "/v1/gemm/validate"])
@pytest.mark.parametrize("case", UNREADABLE)
def test_an_unreadable_body(http, path, case):
    arguments, words = UNREADABLE[case]
    violation = refusal(http.post(path, **arguments), 400)
    assert violation["code"] == "body.unreadable"
    assert words in violation["message"]


@pytest.mark.parametrize("headers", [{"Content-Type": "text/csv"}, {"Content-Encoding": "br"}])
def test_an_unknown_form(http, headers):
    violation = refusal(http.post("/v1/gemm", content="1,2", headers=headers), 415)
    assert [violation["field"]] == list(headers)


def test_unknown_routes_and_methods(http):
    assert refusal(http.post("/v1/gem"), 404)["code"] == "route.unknown"
    assert refusal(http.get("/docs/assets/absent.js"), 404)["code"] == "route.unknown"
    reply = http.get("/v1/gemm")
    assert refusal(reply, 405)["code"] == "route.method"
    assert reply.headers["Allow"] == "POST"
