"""What every operation should give, in float64 and int64. It shares no code with the engines."""

import math

import ml_dtypes
import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])

ACTIVATIONS = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: a * x + b,
    "relu": lambda x, a, b: np.maximum(0, x),
    "bounded_relu": lambda x, a, b: np.minimum(a, np.maximum(0, x)),
    "lu_bounded_relu": lambda x, a, b: np.minimum(a, np.maximum(b, x)),
    "leaky_relu": lambda x, a, b: np.where(x > 0, x, a * x),
    "soft_relu": lambda x, a, b: np.logaddexp(0, x),
    "elu": lambda x, a, b: np.where(x > 0, x, a * np.expm1(x)),
    "logistic": lambda x, a, b: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, a, b: a * np.tanh(b * x),
    "abs": lambda x, a, b: np.abs(x),
    "square": lambda x, a, b: x * x,
    "sqrt": lambda x, a, b: np.sqrt(x),
    "hard_swish": lambda x, a, b: x * np.clip(x + 3, 0, 6) / 6,
    "swish": lambda x, a, b: x / (1 + np.exp(-a * x)),
    "gelu": lambda x, a, b: x * (1 + erf(x / math.sqrt(2))) / 2,
    "gelu_tanh": lambda x, a, b: (
        x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    ),
}


def numpy_dtype(name):
    return np.dtype(getattr(ml_dtypes, name) if name == "bfloat16" or "float8" in name else name)


def random(rng, shape, dtype):
    """Uniform in [−1, 1], or over the whole of an integer type."""
    dtype = numpy_dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    values = rng.uniform(-1, 1, shape)
    return (values + 1j * rng.uniform(-1, 1, shape) if dtype.kind == "c" else values).astype(dtype)


def widen(x):
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def convolve(a, b, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    if groups > 1:
        pairs = zip(np.split(a, groups, -1), np.split(b, groups, -1), strict=True)
        return np.concatenate([convolve(*x, stride, padding, dilation) for x in pairs], -1)
    padded = np.pad(a, [(0, 0), padding[:2], padding[2:], (0, 0)])
    span = [(taps - 1) * step + 1 for taps, step in zip(b.shape[:2], dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, span, axis=(1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return np.einsum("iyxcuv,uvcn->iyxn", windows, b, optimize=True)


def product(a, b, info, a_zero_point=0, b_zero_point=0):
    if info.get("transpose_a") and a.ndim > 1:
        a = a.mT
    if info.get("transpose_b") and b.ndim > 1:
        b = b.mT
    if info.get("reinterpret_input_as_3d"):
        a = a.reshape(*a.shape[:-3], math.prod(a.shape[-3:-1]), a.shape[-1])
    a = a - (np.array(a_zero_point)[:, None] if np.ndim(a_zero_point) else a_zero_point)
    b = b - np.array(b_zero_point)
    if info.get("convolution") is not None:
        return convolve(a, b, **info["convolution"])
    out = a @ b
    if depth := info.get("depth_output_gemm3d"):
        out = out.reshape(*out.shape[:-2], depth, out.shape[-2] // depth, out.shape[-1])
    return out


def scalar(value):
    return complex(*value) if isinstance(value, list | tuple) else value


@np.errstate(all="ignore")
def gemm(config, a, b, c=None, bias=None):
    """Return the exact result, and the sum of the magnitudes of the terms behind each element."""
    info = config.get("gemm_info", {})
    alpha, beta = scalar(config.get("alpha", 1)), scalar(config.get("beta", 1))
    exact = alpha * product(widen(a), widen(b), info)
    mass = abs(alpha) * product(abs(widen(a)), abs(widen(b)), info)
    for weight, term in ((beta, c), (1, bias)):
        if term is not None and weight:
            exact, mass = exact + weight * widen(term), mass + abs(weight * widen(term))
    return activated(exact, info.get("activation", "identity")), mass


def activated(x, activation):
    given = {"function": activation} if isinstance(activation, str) else activation
    return ACTIVATIONS[given["function"]](x, given.get("a", 1), given.get("b", 1))


@np.errstate(all="ignore")
def add(config, a, b=None):
    """Returns what `gemm` does."""
    terms = [scalar(config.get("alpha", 1)) * widen(a)]
    terms += [] if b is None else [scalar(config.get("beta", 1)) * widen(b)]
    return activated(sum(terms), config.get("activation", "identity")), sum(map(abs, terms))


@np.errstate(all="ignore")
def assert_close(actual, exact, mass, sums_in):
    """Allow a few roundings of the sum, in dtype `sums_in`, and one of the result."""
    assert actual.shape == np.shape(exact)
    result = ml_dtypes.finfo(actual.dtype)
    allowed = 8 * np.finfo(sums_in).eps * (mass + abs(exact) + 1)
    allowed = allowed + float(result.eps) / 2 * abs(exact) + float(result.smallest_subnormal)
    finite = np.isfinite(np.asarray(exact).astype(actual.dtype))
    expected = np.asarray(exact).astype(actual.dtype)
    np.testing.assert_array_equal(widen(actual)[~finite], widen(expected)[~finite])
    error = abs(widen(actual) - exact)
    wrong = finite & ~(error <= np.nan_to_num(allowed, nan=np.inf))
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} wrong, first at {np.argwhere(wrong)[0].tolist()}: "
        f"{actual[wrong][0]} for {np.asarray(exact)[wrong][0]}"
    )


def top_k(scores, k):
    """Values and indices: largest first, ties to the lower index, NaN last."""
    indices = np.argsort(-widen(scores), axis=-1, kind="stable")[..., :k]
    return np.take_along_axis(scores, indices, axis=-1), indices


@np.errstate(all="ignore")
def dequantized(b, name):
    """What a [K, N] matrix stands for once it is quantized, by the formula in the manual."""
    greatest, depth, scale_dtype = {"int8": (127, len(b), "float32"), "int4": (7, 32, "bfloat16")}[
        name
    ]
    out = np.empty(b.shape)
    for first in range(0, len(b), depth):
        group = b[first : first + depth].astype(np.float32)
        scale = (abs(group).max(axis=0) / greatest).astype(numpy_dtype(scale_dtype))
        integers = np.nan_to_num(np.rint(group / scale.astype(np.float32)))
        out[first : first + depth] = integers.clip(-greatest, greatest) * widen(scale)
    return out


@np.errstate(all="ignore")
def scaled(values, scale=1.0, zero_point=0, block=None):
    """What a scaled operand stands for."""

    def of_each(part):
        if not block or np.size(part) == 1:
            return widen(np.asarray(part))
        rows, columns = np.indices(values.shape[-2:])
        return widen(part)[..., rows // block[0], columns // block[1]]

    return (widen(values) - of_each(zero_point)) * of_each(scale)


def round_away(x):
    return np.copysign(np.floor(abs(x.astype(np.float64)) + 0.5), x)


def fixed_point(real):
    fraction, exponent = np.frexp(np.array(real, np.float64))
    multiplier = round_away(fraction * 2**31).astype(np.int64)
    carried = multiplier == 2**31
    multiplier, shift = multiplier >> carried, -exponent.astype(np.int64) - carried
    return np.where(shift > 31, 0, multiplier), np.where(shift > 31, 0, shift)


def output_stage(x, stage):
    zero_point = stage.get("zero_point", 0)
    x = x.astype(object)  # Python's integers, which never wrap.
    if stage["type"] == "integer":
        scaled = (x + stage.get("offset", 0)) * np.array(stage["multiplier"])
        y = scaled >> np.array(stage.get("shift", 0))
    elif stage["type"] == "fixed_point":
        if "real_multiplier" in stage:
            multiplier, shift = fixed_point(stage["real_multiplier"])
        else:
            multiplier, shift = np.array(stage["multiplier"]), np.array(stage["shift"])
        if stage.get("rounding") == "single":
            y = (x * multiplier + (1 << (30 + shift))) >> (31 + shift)
        else:
            left, right = np.maximum(-shift, 0), np.maximum(shift, 0)
            high = ((x << left) * multiplier + 2**30) >> 31
            high = np.where(left, high, np.minimum(high, 2**31 - 1))
            y = np.sign(high) * ((abs(high) + ((1 << right) >> 1)) >> right)
        y = y + zero_point
    else:
        y = x.astype(np.float32) * np.array(stage["real_multiplier"], np.float32)
        if stage["dtype"] == "float32":
            y = y + np.float32(zero_point)
        elif stage.get("rounding") == "half_away":
            y = round_away(y + np.float32(zero_point))
        else:
            y = np.rint(y).astype(np.float64) + zero_point
    y = np.clip(y, stage.get("min"), stage.get("max"))
    return y if stage["dtype"] == "float32" else saturate(y, stage["dtype"])


def saturate(x, dtype):
    return np.clip(x, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def gemmlowp(config, a, b, bias=None):
    info = config.get("gemm_info", {})
    zero_points = config.get("a_zero_point", 0), config.get("b_zero_point", 0)
    # float64 holds these sums exactly, and multiplies far faster than int64.
    x = np.asarray(product(widen(a), widen(b), info, *zero_points)).astype(np.int64)
    x = saturate(x if bias is None else x + bias, np.int32)
    stage = info.get("output_stage")
    return output_stage(np.atleast_1d(x), stage).reshape(x.shape) if stage else x


@np.errstate(all="ignore")
def mul(config, a, b):
    """Integer results are exact. Float results are unrounded, for `assert_close`."""
    scale, quantization = config.get("scale", 1), config.get("quantization", {})
    dtype = numpy_dtype(config.get("out", {}).get("dtype") or np.result_type(a, b).name)
    if dtype.kind not in "iu":
        return widen(a) * widen(b) * scale
    a, b = a.astype(np.int64), b.astype(np.int64)
    if "out" in quantization:
        qa, qb, out = (quantization[name] for name in ("a", "b", "out"))
        exact = (a - qa.get("zero_point", 0)) * (b - qb.get("zero_point", 0))
        real = exact * (qa["scale"] * qb["scale"] * scale / out["scale"])
        return saturate(np.rint(real) + out.get("zero_point", 0), dtype)
    if abs(scale - 1 / 255) <= 1e-5:
        y = (2 * a * b + 255) // 510
    else:
        y = np.sign(a * b) * (abs(a * b) // round(1 / scale))
    return y.astype(dtype) if config.get("overflow") == "wrap" else saturate(y, dtype)
