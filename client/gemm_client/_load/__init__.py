"""The load test behind `gemm load`."""
