"""Requests to try from /docs, by operation and title. A test posts each of them."""

from typing import Any

Examples = dict[str, dict[str, Any]]

# For every route.
WITH_DATA: dict[str, Examples] = {
    "gemm": {
        "A product": {"a": [[1, 2], [3, 4]], "b": [[5, 6], [7, 8]]},
        "A linear layer with PyTorch's weight layout": {
            "a": {"dtype": "float32", "data": [[1, -2, 3]]},
            "b": [[0.5, 0.25, 0], [-1, 1, 0.5]],
            "bias": [0.5, 0.5],
            "gemm_info": {"transpose_b": True, "activation": "relu"},
        },
        "The two best matches of each query": {
            "a": [[1, 0], [0.6, 0.8]],
            "b": [[0, 1], [1, 0], [0.8, 0.6]],
            "gemm_info": {"transpose_b": True},
            "top_k": 2,
        },
        "Complex numbers": {
            "a": {"dtype": "complex64", "data": [[[0, 1], [2, 0]]]},
            "b": {"dtype": "complex64", "data": [[[0, 1]], [[1, 1]]]},
        },
        "A 2×2 convolution": {
            "a": {"dtype": "float32", "shape": [1, 3, 3, 1], "data": [1, 2, 3, 4, 5, 6, 7, 8, 9]},
            "b": {"dtype": "float32", "shape": [2, 2, 1, 1], "data": [1, 0, 0, 1]},
            "gemm_info": {"convolution": {"stride": [1, 1], "padding": [0, 0, 0, 0]}},
        },
        "Weights with a scale for each row": {
            "a": [[1, 2]],
            "b": {"dtype": "int8", "data": [[100, -50], [20, 127]], "scale": [[0.5], [0.25]]},
            "gemm_info": {"transpose_b": True},
        },
    },
    "gemmlowp": {
        "An exact product": {
            "a": {"dtype": "uint8", "data": [[255, 255]]},
            "b": {"dtype": "int8", "data": [[127], [127]]},
        },
        "A quantized layer": {
            "a": {"dtype": "uint8", "data": [[130, 120, 200]]},
            "b": {"dtype": "int8", "data": [[3, -7], [5, 2], [-1, 9]]},
            "a_zero_point": 128,
            "bias": [100, -100],
            "gemm_info": {
                "output_stage": {
                    "type": "fixed_point",
                    "dtype": "uint8",
                    "zero_point": 128,
                    "real_multiplier": [0.25, 0.125],
                }
            },
        },
    },
    "mul": {
        "A row, broadcast": {"a": [[1, 2], [3, 4]], "b": [10, 100]},
        "Pixels times a mask": {
            "a": {"dtype": "uint8", "data": [200, 100, 50]},
            "b": [255, 128, 0],
            "scale": 1 / 255,
        },
    },
    "add": {
        "A difference, then ReLU": {
            "a": [[1, 5], [7, 2]],
            "b": [3, 4],
            "beta": -1,
            "activation": "relu",
        },
        "Converting": {
            "a": {"dtype": "uint8", "data": [0, 51, 255]},
            "alpha": 1 / 255,
            "out": {"dtype": "float16"},
        },
    },
    "search": {
        "The nearest two rows": {
            "a": [1, 1],
            "b": [[0, 0], [1, 2], [5, 5]],
            "k": 2,
            "metric": "l2",
        },
        "Among some rows, above a threshold": {
            "a": [[1, 0], [0, 1]],
            "b": [[1, 0], [3, 4], [0, 2], [-1, 0]],
            "metric": "cosine",
            "only": [1, 2, 3],
            "threshold": 0.5,
            "k": 2,
        },
    },
    "normalize": {"A layer norm": {"a": [[1, 2, 6]], "weight": [1, 1, 2], "bias": [0, 0, 1]}},
    "softmax": {"With a mask": {"a": [[1, 2, 3], [4, 4, 4]], "mask": [1, 1, 0], "scale": 0.5}},
    "take": {"Two rows": {"a": [[1, 2], [3, 4], [5, 6]], "indices": [2, 0]}},
    "view": {"A transpose": {"a": [1, 2, 3, 4, 5, 6], "reshape": [2, -1], "permute": [1, 0]}},
    "chain": {
        "Two layers": {
            "steps": [
                {
                    "id": "h",
                    "op": "gemm",
                    "a": [[1, -2]],
                    "b": [[1, 0, -1], [0, 1, -1]],
                    "gemm_info": {"activation": "relu"},
                },
                {"id": "y", "op": "gemm", "a": {"step": "h"}, "b": [[1], [10], [100]]},
            ]
        },
        "Several outputs": {
            "steps": [
                {"id": "x", "op": "mul", "a": [[1, 2]], "b": [3, -1]},
                {"id": "y", "op": "gemm", "a": {"step": "x"}, "b": [[1, 2], [3, 4]], "top_k": 1},
            ],
            "outputs": ["x", "y"],
        },
    },
}

# For gemm, in this order: the first stores what the others read.
WITH_STORE: Examples = {
    "Store a result as example.weight": {
        "a": {"dtype": "float32", "data": [[1, 0], [0, 1], [1, 1]]},
        "b": [[0.6, 0.8], [0.8, -0.6]],
        "store_as": "example.weight",
    },
    "Multiply by example.weight, once it is stored": {
        "a": [[1, 2]],
        "b": {"tensor": "example.weight"},
        "gemm_info": {"transpose_b": True},
    },
    "Search an int8 form of example.weight, once it is stored": {
        "a": [[1, 2]],
        "b": {"tensor": "example.weight", "quantize": "int8"},
        "gemm_info": {"transpose_b": True},
        "top_k": 2,
    },
}

# For validate, estimate and benchmark.
DESCRIBED: dict[str, Examples] = {
    "gemm": {
        "Shapes alone": {
            "a": {"dtype": "float32", "shape": [512, 256]},
            "b": {"dtype": "float32", "shape": [256, 384]},
        },
        "A kernel config (needs OpenCL)": {
            "a": {"dtype": "float32", "shape": [37, 23]},
            "b": {"dtype": "float32", "shape": [23, 51]},
            "engine": "opencl",
            "kernel": {
                "name": "reshaped_only_rhs",
                "lhs_info": {"m0": 4},
                "rhs_info": {"n0": 4, "k0": 4, "h0": 2, "interleave": True, "transpose": True},
            },
        },
    },
    "gemmlowp": {
        "Shapes alone": {
            "a": {"dtype": "uint8", "shape": [512, 256]},
            "b": {"dtype": "int8", "shape": [256, 384]},
        }
    },
    "mul": {
        "Shapes alone": {
            "a": {"dtype": "float32", "shape": [1024, 1024]},
            "b": {"dtype": "float32", "shape": [1024]},
        }
    },
    "add": {"Shapes alone": {"a": {"dtype": "float32", "shape": [512, 768]}, "activation": "gelu"}},
    "search": {
        "Shapes alone": {
            "a": {"dtype": "float32", "shape": [64, 384]},
            "b": {"dtype": "float32", "shape": [5000, 384]},
        }
    },
    "normalize": {"Shapes alone": {"a": {"dtype": "float32", "shape": [512, 768]}, "kind": "rms"}},
    "softmax": {"Shapes alone": {"a": {"dtype": "float32", "shape": [12, 64, 64]}, "causal": True}},
    "take": {
        "Shapes alone": {
            "a": {"dtype": "float32", "shape": [100, 384]},
            "indices": {"dtype": "int64", "shape": [8, 64]},
        }
    },
    "view": {
        "Shapes alone": {
            "a": {"dtype": "float32", "shape": [8, 64, 384]},
            "reshape": [0, 0, 12, -1],
            "permute": [0, 2, 1, 3],
        }
    },
    "chain": {
        "Shapes alone": {
            "steps": [
                {
                    "id": "h",
                    "op": "gemm",
                    "a": {"dtype": "float32", "shape": [16, 256]},
                    "b": {"dtype": "float32", "shape": [256, 1024]},
                    "gemm_info": {"activation": "gelu"},
                },
                {
                    "id": "y",
                    "op": "gemm",
                    "a": {"step": "h"},
                    "b": {"dtype": "float32", "shape": [1024, 256]},
                },
            ]
        }
    },
}
