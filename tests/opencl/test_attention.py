"""`attention`, whose instructions are emulated where the device lacks them."""

import pytest

from engines.opencl.kernels.tensor_core import attention
from engines.ops.configs import Gemm, Softmax
from engines.runtime import Runtime
from tests.engines.test_folding import launched
from tests.opencl.warp_emulation import add_kernel
from tests.support.attention import check, operands, random_mask
from tests.support.harness import Subject

STEPS = [
    (Gemm(gemm_info={"transpose_b": True}), {"a": "q", "b": "k"}),
    (Softmax(), {"a": 0}),
    (Gemm(), {"a": 1, "b": "v"}),
]


@pytest.fixture
def subject(engine, monkeypatch):
    add_kernel("attention", engine, monkeypatch)
    return Subject(Runtime([engine]), engine.name, "attention")


def test_heads_in_two_strips_with_a_mask_by_key(subject, monkeypatch):
    monkeypatch.setattr(attention, "CROWD", 0)
    given = operands("bfloat16", 70, 65, 2 * 8, 2 * 24, (2,))
    assert check(subject, 2, scale=-0.4, **given, mask=random_mask(2, 1, 1, 65))


def test_a_causal_mask_by_query(subject):
    given = operands("bfloat16", 130, 129, 72, 8)
    assert check(subject, causal=True, **given, mask=random_mask(130, 129))


@pytest.mark.parametrize("is_broken", [False, True])
def test_the_steps_run_if_it_fails_its_self_test(subject, engine, monkeypatch, is_broken):
    if is_broken:
        monkeypatch.setattr(attention, "scale_range", lambda _: (0, 1e-9))
    left = launched(subject.runtime, STEPS, operands("bfloat16", 5, 9, 32, 32), tolerance=0.05)
    assert left == (["gemm", "softmax", "gemm"] if is_broken else ["attention"])
    assert ("self-test" in engine.dropped.get("attention", "")) == is_broken
