"""The CPU engine: loops compiled by Numba, around routines emitted as LLVM vector IR."""
