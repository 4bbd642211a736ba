"""What each kernel takes. The conformance suite holds it to this, so none can pass by refusing."""

from engines.ops.table import resolve

HALVES = "float16", "bfloat16"
BYTES = "uint8", "int8"
E5M2 = "float8_e5m2"


def direct(problem):
    a, b = problem.a, problem.b
    lies_well = not b.quantize and (problem.n == 1 or not b.transposed)
    is_small = b.nbytes <= b.matrices * (32 << 10)
    return a.dtype == b.dtype in ("float32", "float64") and lies_well and is_small


def amx(problem):
    may_round = problem.fast_math and problem.a.dtype == "float32"
    return not problem.b.quantize and (may_round or problem.a.dtype in ("bfloat16", *BYTES))


def has_float32_sums(problem):
    return problem.a.dtype in ("float32", *HALVES)


def narrow(problem):
    return problem.b.quantize and problem.b.quantize.zero_points != "reals"


def tensor_scaled(problem):
    return narrow(problem) and (problem.a.dtype, problem.b.quantize.values) != ("float32", E5M2)


def tensor_core(problem):
    """On Hopper."""
    if problem.a.dtype in BYTES and problem.accumulator == "int32":
        return not (problem.patches and problem.epilogue.b_zero_point)
    if problem.accumulator in ("float64", "complex64", "complex128"):
        return problem.a.dtype == problem.b.dtype
    return problem.accumulator == "float32" and not problem.b.quantize


def attention(problem):
    is_in_units = problem.depth % 8 == problem.width % 8 == 0
    return problem.dtype in HALVES and is_in_units and max(problem.depth, problem.width) <= 128


def acl(problem, request):
    config, specs = request.config, request.operands
    info, dtype = config.gemm_info, specs["a"].dtype

    def rank(name):
        shape = specs[name].shape
        return len(shape) - next((i for i, x in enumerate(shape) if x != 1), len(shape))

    if c := specs.get("c"):
        is_3d = info.reinterpret_input_as_3d or info.depth_output_gemm3d
        if (is_3d and rank("c") > 1) or (c.dtype != dtype and config.beta):
            return False
    dtypes = {problem.a.dtype, specs["b"].dtype, config.out.dtype or dtype}
    is_plain = dtype in ("float32", "float16") and dtypes == {dtype} and not problem.b.quantize
    return is_plain and rank("a") <= 4 and rank("b") <= 3 and not info.convolution


def without_patches(takes):
    return lambda problem: not problem.patches and takes(problem)


# By engine and kernel. Any other takes every request of its operations.
ABILITIES = {
    ("cpu", "amx"): amx,
    ("cpu", "attention"): lambda x: x.m > 8 or x.keys <= 64,
    ("cpu", "bytewise"): lambda x: x.accumulator == "int32",
    ("cpu", "direct"): without_patches(direct),
    ("cpu", "gemv"): without_patches(lambda x: x.accumulator in ("float32", "float64", "int32")),
    ("opencl", "gemv"): without_patches(has_float32_sums),
    ("opencl", "tensor_core"): tensor_core,
    ("opencl", "tensor_gemv"): without_patches(lambda x: has_float32_sums(x) and not x.b.quantize),
    ("opencl", "attention"): attention,
    ("opencl", "weight_only"): narrow,
    ("opencl", "tensor_scaled"): tensor_scaled,
    **{("opencl", name): acl for name in ("native", "reshaped", "reshaped_only_rhs")},
}


def takes(engine, kernel, request):
    resolution = resolve(request)
    assert not resolution.violations, "the test's own request is wrong"
    ability = ABILITIES.get((engine.partition(":")[0], kernel))
    arguments = (resolution.problem, request) if ability is acl else (resolution.problem,)
    if ability is tensor_scaled and resolution.equivalent and narrow(resolution.problem):
        return True  # In fp8.
    return ability is None or bool(ability(*arguments))
