"""The `gemm` command."""
