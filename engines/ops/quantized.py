"""Weight-only formats of a stored B, in the one layout that both engines read.

    panel   64 columns; the last panel is padded with zeros
      group   all of K for int8, 32 of K for int4; the last group is padded with zeros
        scales  64 of them: float32 for int8, bfloat16 for int4
        rows    int8: one k, as a signed byte for each column
                int4: eight k, as a 32-bit word for each column, with the first in its lowest
                nibble. A nibble is its integer plus 8

A weight stands for its integer times its scale, a product that float32 holds to within a rounding.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from engines.ops.dtypes import DTYPES, Array

PANEL_COLUMNS = 64
NIBBLE_ZERO = 8
CHUNK_WEIGHTS = 1 << 18  # Quantized at a time, so that temporaries stay in the caches.

FormatName = Literal["int8", "int4"]


@dataclass(frozen=True)
class Format:
    bits: int
    row_depth: int
    group: int | None  # Weights along K that share a scale; None for all.
    scale_dtype: str

    @property
    def greatest(self) -> int:
        """Of its integers."""
        return (1 << self.bits - 1) - 1

    @property
    def row_bytes(self) -> int:
        return PANEL_COLUMNS * self.row_depth * self.bits // 8

    @property
    def scales_bytes(self) -> int:
        return PANEL_COLUMNS * DTYPES[self.scale_dtype].size

    def group_depth(self, k: int) -> int:
        return self.group or k

    def group_bytes(self, k: int) -> int:
        return self.scales_bytes + self.group_depth(k) // self.row_depth * self.row_bytes

    def panel_bytes(self, k: int) -> int:
        return -(-k // self.group_depth(k)) * self.group_bytes(k)

    def nbytes(self, k: int, n: int) -> int:
        return -(-n // PANEL_COLUMNS) * self.panel_bytes(k)

    def quantize(self, weights: Array, target: Array) -> Array:
        """Fill the bytes of `target` from a [K, N] matrix in any order, and return it."""
        k, n = weights.shape
        groups = target.reshape(-(-n // PANEL_COLUMNS), -1, self.group_bytes(k))
        step = max(CHUNK_WEIGHTS // (k * PANEL_COLUMNS), 1)
        with np.errstate(all="ignore"):
            for first in range(0, len(groups), step):
                columns = weights[:, first * PANEL_COLUMNS : (first + step) * PANEL_COLUMNS]
                self._quantize_panels(columns, groups[first : first + step])
        return target

    def _quantize_panels(self, weights: Array, target: Array) -> None:
        (k, n), (panels, groups, _) = weights.shape, target.shape
        depth, greatest = self.group_depth(k), self.greatest
        padded = np.zeros((groups * depth, panels * PANEL_COLUMNS), np.float32)
        padded[:k, :n] = weights
        x = padded.reshape(groups, depth, panels, PANEL_COLUMNS)
        # The scale is rounded first, so the integers make up for it.
        scales = (np.abs(x).max(axis=1) / greatest).astype(DTYPES[self.scale_dtype].numpy)
        x /= scales.astype(np.float32)[:, None]
        x[np.isnan(x)] = 0  # Zeros; or a group with NaN or infinity, whose scale then gives NaN.
        np.rint(x, out=x).clip(-greatest, greatest, out=x)
        rows: Array = x.astype(np.int8).view(np.uint8)
        if self.bits == 4:
            rows += NIBBLE_ZERO
            pairs = rows[:, ::2] | rows[:, 1::2] << 4
            rows = np.stack([pairs[:, byte::4] for byte in range(4)], axis=-1)
        target[..., : self.scales_bytes] = scales.view(np.uint8).swapaxes(0, 1)
        target[..., self.scales_bytes :] = np.moveaxis(rows, 2, 0).reshape(panels, groups, -1)


FORMATS = {"int8": Format(8, 1, None, "float32"), "int4": Format(4, 8, 32, "bfloat16")}
