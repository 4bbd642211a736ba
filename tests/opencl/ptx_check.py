"""Compiles the kernels for NVIDIA with clang and assembles them with NVIDIA's ptxas.

`make test-ptx` runs this. It needs no GPU, and shows that the PTX is legal, not that it is right.
"""

import re
import subprocess
import sysconfig
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from engines.opencl.device.device import UNIT_REGISTERS
from engines.opencl.device.programs import Programs
from engines.opencl.kernels.gemv import Gemv
from engines.opencl.kernels.rowwise import Rowwise
from engines.opencl.kernels.search import MOST_SCORERS, Screened
from engines.opencl.kernels.streamed import registers_for
from engines.opencl.kernels.tensor_core import attention, gemv, maps, scaled_tiles, weight_only
from engines.opencl.kernels.tensor_core.ptx import Retarget, has_registers, source_for
from engines.opencl.kernels.tensor_core.shapes import TILES, format_of, instructions_for
from engines.opencl.kernels.tiles import shipped_tiles
from engines.ops.attention import Attention
from engines.ops.configs import Gemm, GemmLowp, Search, Softmax
from engines.ops.gemm_problem import MOST_PLAIN_TERMS
from engines.ops.quantized import FORMATS, Format
from engines.ops.request import Request, TensorSpec
from engines.ops.table import resolve
from tests.opencl.support import UNBUILT

CLANG = (
    "clang-19 -x cl -cl-std=CL1.2 -target nvptx64-nvidia-nvcl -nogpulib -O3 -S -w -Dasm=__asm__ "
    "-Xclang -target-feature -Xclang +ptx85 "
    "-Xclang -mlink-builtin-bitcode -Xclang /usr/lib/clc/nvptx64--nvidiacl.bc"
)

LONG_K = MOST_PLAIN_TERMS + 8
CONVOLUTION = {"convolution": {"padding": [1, 1, 1, 1]}}
CASES = {
    "float16, stored directly": ("float16", Gemm(gemm_info={"activation": "relu"})),
    "bfloat16, common epilogue": (
        "bfloat16",
        Gemm(gemm_info={"activation": "tanh"}),
        None,
        None,
        512,
        511,
    ),
    "float32, split": ("float32", Gemm()),
    "float32 by float16": ("float32", Gemm(), "float16"),
    "float32 by bfloat16": ("float32", Gemm(), "bfloat16"),
    "tf32": ("float32", Gemm(gemm_info={"fast_math": True})),
    "float16, long": ("float16", Gemm(), None, None, LONG_K),
    "float32, long": ("float32", Gemm(), None, None, LONG_K),
    "int8, stored directly": ("int8", GemmLowp()),
    "float16, GELU": ("float16", Gemm(gemm_info={"activation": "gelu", "transpose_b": True})),
    "float16, both across K": ("float16", Gemm(gemm_info={"transpose_a": True})),
    "float64": ("float64", Gemm()),
    "complex64": ("complex64", Gemm()),
    "complex128": ("complex128", Gemm()),
    "float16 convolution": ("float16", Gemm(gemm_info=CONVOLUTION)),
    "float32 convolution": ("float32", Gemm(gemm_info=CONVOLUTION)),
    "uint8 convolution": ("uint8", GemmLowp(gemm_info=CONVOLUTION, a_zero_point=3)),
    "uint8 with zero points": ("uint8", GemmLowp(a_zero_point=3, b_zero_point=4)),
}
FEW_ADDRESSES = 64  # Bytes.
EVERY_TILE = "float16, GELU", "float16 convolution", "float64"
CAPABILITIES = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)


def problem_of(dtype, config, b_dtype=None, quantize=None, k=512, n=512):
    a, b = ((8, 8, 8, k), (3, 3, k, n)) if config.gemm_info.convolution else ((512, k), (k, n))
    b = TensorSpec(b_dtype or dtype, b, stored=True, quantize=quantize)
    return resolve(Request.of(config, {"a": TensorSpec(dtype, a), "b": b})).problem


def assemble(source, folder, *options, tile=None, capability=(8, 0)):
    target = "sm_{}{}".format(*capability)
    command = [
        *CLANG.split(),
        f"-march={min(target, 'sm_90', key=lambda x: int(x[3:]))}",
        "-",
        "-o",
        "-",
    ]
    ptx = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True).stdout
    if b"//SM90A" in ptx:
        ptx, target = Retarget(tile)(ptx), "sm_90a"
    (folder / "kernel.ptx").write_bytes(ptx)
    ptxas = next(Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/ptxas"))
    command = [ptxas, "-v", *options, f"-arch={target}", "kernel.ptx"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def spilled(result):
    return int(re.search(r"(\d+) bytes spill stores", result.stderr)[1])


def variants():
    """Each case with the largest and the smallest tile of each instruction, and some with all."""
    for name, case in CASES.items():
        problem = problem_of(*case)
        tiles = [x for x in TILES if x.takes(format_of(problem)) and has_registers(problem, x)]
        hoppers = [tile for tile in tiles if tile.instruction == "wgmma"]
        for tile in tiles:
            if tile in hoppers[1:-1] and name not in EVERY_TILE:
                continue
            found = [x for x in CAPABILITIES if tile.instruction in instructions_for(x)]
            for each in found if name in EVERY_TILE else found[:1]:
                title = (
                    f"{name}, {tile.instruction} {tile.m}x{tile.n}{'*' * tile.alternates}, {each}"
                )
                yield pytest.param(problem, tile, each, id=title)


@pytest.mark.parametrize(("problem", "tile", "capability"), [*variants()])
def test_it_assembles_without_spilled_sums_or_serialised_products(
    problem, tile, capability, tmp_path
):
    source = source_for(problem, format_of(problem), tile)
    result = assemble(source, tmp_path, tile=tile, capability=capability)
    assert result.returncode == 0, result.stderr
    assert spilled(result) <= FEW_ADDRESSES
    assert "(C75" not in result.stderr  # ptxas's notes on wgmma and setmaxnreg.


def check_fit(module, problem, strip, crowd, folder):
    source = module.source_for(module.defines_for(problem, strip))
    result = assemble(source, folder, f"-maxrregcount={registers_for(crowd)}")
    assert result.returncode == 0, result.stderr
    assert spilled(result) <= FEW_ADDRESSES


@pytest.mark.parametrize("octets", weight_only.OCTETS)
@pytest.mark.parametrize(
    ("dtype", "form"),
    [
        *product(["float32", "bfloat16"], FORMATS.values()),
        ("float32", Format("int8", 32, "bytes")),
        ("bfloat16", Format("float8_e4m3fn", 128)),
        ("float16", Format("float8_e5m2")),
    ],
    ids=str,
)
def test_weight_only_fits_its_share_of_the_registers(dtype, form, octets, tmp_path):
    problem = problem_of(dtype, Gemm())
    problem = replace(problem, b=problem.b._replace(dtype="float32", quantize=form))
    check_fit(weight_only, problem, weight_only.Strip(octets), weight_only.CROWD, tmp_path)


# The dtype of A and its scales in a row, the format of B, and more of the request.
SCALED_CASES = {
    "int4": ("bfloat16", 0, FORMATS["int4"]),
    "int8 with zero points": ("float16", 0, Format("int8", 64, "bytes")),
    "e5m2": ("bfloat16", 0, Format("float8_e5m2")),
    "int8, split": ("float32", 0, FORMATS["int8"]),
    "e4m3, long": ("bfloat16", 0, Format("float8_e4m3fn", 128), LONG_K),
    "fp8 by rows, GELU": ("float8_e5m2", 1, Format("float8_e4m3fn"), 512, "gelu"),
    "fp8 in blocks": ("float8_e4m3fn", 4, Format("float8_e4m3fn", 128)),
}


def scaled_problem(dtype, a_scales, form, k=512, activation=None):
    problem = problem_of("float32", Gemm(gemm_info={"activation": activation}), k=k)
    a, b = problem.a._replace(dtype=dtype), problem.b._replace(quantize=form)
    return replace(problem, a=a, b=b, a_scales=a_scales)


def scaled_variants():
    for name, case in SCALED_CASES.items():
        for config in scaled_tiles.configs_for(problem := scaled_problem(*case)):
            yield pytest.param(problem, config, id=f"{name}, {config.tile.m}x{config.tile.n}")


@pytest.mark.parametrize(("problem", "config"), [*scaled_variants()])
def test_tensor_scaled_assembles_without_spilled_sums_or_serialised_products(
    problem, config, tmp_path
):
    source = scaled_tiles.source_for(problem, config)
    result = assemble(source, tmp_path, tile=config.tile, capability=(9, 0))
    assert result.returncode == 0, result.stderr
    assert spilled(result) <= FEW_ADDRESSES
    assert "(C75" not in result.stderr


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("b_dtype", "strip"), [(name, x) for name, strips in gemv.STRIPS.items() for x in strips]
)
def test_tensor_gemv_fits_its_share_of_the_registers(strip, b_dtype, transposed, tmp_path):
    problem = problem_of("float32", Gemm(gemm_info={"transpose_b": transposed}), b_dtype)
    check_fit(gemv, problem, strip, strip.crowd, tmp_path)


@pytest.mark.parametrize(
    ("dtype", "depth", "strips", "mask", "capability"),
    [
        *[("float16", 32, 2, 1, each) for each in CAPABILITIES],
        ("bfloat16", 64, 2, 1, (9, 0)),
        ("bfloat16", 64, 1, 2, (9, 0)),
        ("float16", 128, 1, 1, (9, 0)),
    ],
)
def test_attention_keeps_its_scores_in_registers(dtype, depth, strips, mask, capability, tmp_path):
    specs = dict.fromkeys("qkv", TensorSpec(dtype, (99, depth)))
    specs["mask"] = TensorSpec("bool", (99,) * mask)
    problem = resolve(Request.of(Attention(causal=True), specs)).problem
    source = attention.source_for(attention.defines_for(problem, strips))
    cap = f"-maxrregcount={registers_for(attention.crowd_for(problem, strips))}"
    result = assemble(source, tmp_path, cap, capability=capability)
    print(result.stderr)
    assert result.returncode == 0, result.stderr
    assert spilled(result) <= FEW_ADDRESSES


def test_the_writer_of_tensor_maps_assembles(tmp_path):
    result = assemble(maps.writer_source(), tmp_path, capability=(9, 0))
    assert result.returncode == 0, result.stderr
    assert "\ntensormap.replace" in (tmp_path / "kernel.ptx").read_text().replace("\t", "")


def test_an_illegal_instruction_is_caught(tmp_path):
    problem = problem_of("float16", Gemm())
    source = source_for(problem, format_of(problem), TILES[0])
    source = source.replace("m64n256k16", "m64n256k8")
    assert assemble(source, tmp_path, tile=TILES[0], capability=(9, 0)).returncode != 0


@pytest.mark.parametrize(("queries", "metric"), [(1, "dot"), (30, "l2"), (100, "cosine")])
def test_the_screen_is_on_the_tensor_cores(engine, monkeypatch, queries, metric, tmp_path):
    builds = {}
    monkeypatch.setattr(Programs, "get", lambda _, name, *x: builds.update({name: x}) or UNBUILT)
    vars(engine.hardware).update(vendor="nvidia", capability=(8, 0), is_cpu=False)
    specs = {"a": TensorSpec("float32", (queries, 96)), "b": TensorSpec("float16", (999, 96))}
    subject = Screened(engine)
    subject.compile(
        subject.plans(resolve(Request.of(Search(metric=metric, k=500), specs)).problem)[0]
    )
    source, options = builds["screen"]
    options = [each.removeprefix("-cl-nv") for each in options]
    assert spilled(assemble(source, tmp_path, *options)) <= FEW_ADDRESSES
    assert "mma.sync" in (tmp_path / "kernel.ptx").read_text()
    source, options = builds["rescore"]
    report = assemble(source, tmp_path, *(each.removeprefix("-cl-nv") for each in options)).stderr
    assert int(re.search(r"Used (\d+) registers", report)[1]) <= UNIT_REGISTERS // MOST_SCORERS


def test_rows_are_reduced_by_shuffles(engine, monkeypatch, tmp_path):
    builds = {}
    monkeypatch.setattr(Programs, "get", lambda _, name, *x: builds.update({name: x}) or UNBUILT)
    vars(engine.hardware).update(vendor="nvidia", capability=(8, 0), is_cpu=False)
    specs = {"a": TensorSpec("bfloat16", (9, 128)), "mask": TensorSpec("bool", (128,))}
    Rowwise(engine).build(resolve(Request.of(Softmax(), specs)).problem, None)
    assert spilled(assemble(builds["rowwise"][0], tmp_path)) == 0
    assert "shfl.sync" in (tmp_path / "kernel.ptx").read_text()


@pytest.mark.parametrize(
    ("kernel", "rows", "quantize"),
    [("gemv", 1, "int4"), ("gemv", 1, "int8"), ("gemv", 8, None), ("tiled", 64, None)],
)
def test_a_cap_on_registers_holds(engine, monkeypatch, kernel, rows, quantize, tmp_path):
    builds = {}
    monkeypatch.setattr(Programs, "get", lambda _, name, *x: builds.update({name: x}) or UNBUILT)
    vars(engine.hardware).update(vendor="nvidia", capability=(8, 0), is_cpu=False)
    engine.tiled.tiles = shipped_tiles(engine.hardware)[-1:]
    b = TensorSpec("float32", (512, 512), stored=True, quantize=quantize)
    request = Request.of(Gemm(), {"a": TensorSpec("float32", (rows, 512)), "b": b})
    subject = Gemv(engine) if kernel == "gemv" else engine.tiled
    subject.compile(subject.plans(resolve(request).problem)[0])
    source, (option,) = builds[kernel]
    result = assemble(source, tmp_path, option.removeprefix("-cl-nv"))
    assert " 0 bytes spill stores" in result.stderr
    assert ("lop3" in (tmp_path / "kernel.ptx").read_text()) == bool(quantize)
    expanded = subprocess.check_output([*CLANG.split(), "-E", "-"], input=source, text=True)
    assert "reqd_work_group_size" not in expanded
