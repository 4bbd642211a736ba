"""Tensors on disk. docs/tensors.md describes the format."""
