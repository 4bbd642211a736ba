"""Narrow weights with their scales, in the one layout that both engines read.

    panel   64 columns; the last panel is padded with zeros
      group   the part of K that shares its scales; the last group is padded with zeros
        scales       64 of them: bfloat16 for int4, and else float32
        zero points  64 float32s, if the format has them
        rows         one k, as a byte for each column. Or for int4, eight k, as a 32-bit word for
                     each column, with the first in its lowest nibble: its integer plus 8

A weight stands for its value, less its zero point, times its scale. Kernels read the NaN of
float8_e4m3fn as a number, which is quicker, so a group that holds one has NaN for its scale.
"""

from typing import Literal, NamedTuple

import numpy as np

from engines.ops.dtypes import ALL_DTYPES, DTYPES, Array

PANEL_COLUMNS = 64
NIBBLE_ZERO = 8
GROUP_DEPTHS = 256, 128, 64, 32
CHUNK_WEIGHTS = 1 << 18  # Laid out at a time, so that temporaries stay in the caches.
GREATEST = {"int8": 127, "int4": 7, "float8_e4m3fn": 448, "float8_e5m2": 57344}

FormatName = Literal["int8", "int4"]


class Format(NamedTuple):
    values: str  # One of GREATEST.
    group: int | None = None  # One of GROUP_DEPTHS, or None for all of K.
    zero_points: Literal["bytes", "reals"] | None = None  # Bytes are whole, from −128 to 127.

    @property
    def greatest(self) -> int:
        return GREATEST[self.values]

    @property
    def deficit(self) -> int:
        """A value is this many times the float16 that has its bits, whose exponent is longer."""
        return 256 if self.values == "float8_e4m3fn" else 1

    @property
    def row_depth(self) -> int:
        return 8 if self.values == "int4" else 1

    @property
    def row_bytes(self) -> int:
        return PANEL_COLUMNS * (4 if self.values == "int4" else 1)

    @property
    def scale_dtype(self) -> str:
        return "bfloat16" if self.values == "int4" else "float32"

    @property
    def scales_bytes(self) -> int:
        return PANEL_COLUMNS * DTYPES[self.scale_dtype].size

    @property
    def head_bytes(self) -> int:
        """Of a group, before its rows."""
        return self.scales_bytes * (2 if self.zero_points else 1)

    def group_depth(self, k: int) -> int:
        return self.group or k

    def group_bytes(self, k: int) -> int:
        return self.head_bytes + self.group_depth(k) // self.row_depth * self.row_bytes

    def panel_bytes(self, k: int) -> int:
        return -(-k // self.group_depth(k)) * self.group_bytes(k)

    def nbytes(self, k: int, n: int) -> int:
        return -(-n // PANEL_COLUMNS) * self.panel_bytes(k)

    def quantize(self, weights: Array, target: Array) -> Array:
        """Fill the bytes of `target` from a [K, N] matrix of reals in any order, and return it."""
        greatest, dtype = self.greatest, ALL_DTYPES.get(self.values, DTYPES["int8"])
        with np.errstate(all="ignore"):
            for columns, groups in self._chunks(weights, target):
                x = self._grouped(weights[:, columns], np.float32)
                # The scale is rounded first, so the values make up for it.
                scales = (np.abs(x).max(axis=1) / greatest).astype(DTYPES[self.scale_dtype].numpy)
                x /= scales.astype(np.float32)[:, None]
                x[np.isnan(x)] = 0  # Zeros; or NaN or infinity, whose group's scale then gives NaN.
                (np.rint(x, out=x) if dtype.is_whole else x).clip(-greatest, greatest, out=x)
                self._fill(groups, x.astype(dtype.numpy).view(np.uint8), scales, 0 * scales)
        return target

    def lay_out(self, values: Array, scales: Array, zero_points: Array, target: Array) -> Array:
        """Likewise from values of one byte, with scales and zero points that are [groups, N]."""
        shift = 128 * (values.dtype == np.uint8)  # Both move, so kernels meet signed bytes only.
        for columns, groups in self._chunks(values, target):
            rows = self._grouped(values[:, columns].view(np.uint8), np.uint8)
            heads = np.zeros((2, len(rows), rows.shape[2]), np.float32)
            for head, given in zip(heads, (scales, zero_points), strict=True):
                head[:, : given[:, columns].shape[1]] = given[:, columns]
            if self.values == "float8_e4m3fn":
                heads[0, (rows & 0x7F).max(axis=1) == 0x7F] = np.nan
            self._fill(groups, rows ^ shift if shift else rows, heads[0], heads[1] - shift)
        return target

    def _chunks(self, weights: Array, target: Array) -> list[tuple[slice, Array]]:
        """Some columns, and their part of `target` as [panels, groups, bytes]."""
        k, n = weights.shape
        panels = target.reshape(-(-n // PANEL_COLUMNS), -1, self.group_bytes(k))
        step = max(CHUNK_WEIGHTS // (k * PANEL_COLUMNS), 1)
        return [
            (slice(at * PANEL_COLUMNS, (at + step) * PANEL_COLUMNS), panels[at : at + step])
            for at in range(0, len(panels), step)
        ]

    def _grouped(self, weights: Array, dtype: type) -> Array:
        """A padded copy, as [groups, depth, columns]."""
        (k, n), depth = weights.shape, self.group_depth(len(weights))
        padded: Array = np.zeros((k + -k % depth, n + -n % PANEL_COLUMNS), dtype)
        padded[:k, :n] = weights
        return padded.reshape(-1, depth, padded.shape[1])

    def _fill(self, target: Array, rows: Array, scales: Array, zero_points: Array) -> None:
        panels, groups, _ = target.shape
        rows = rows.reshape(groups, -1, panels, PANEL_COLUMNS)
        if self.values == "int4":
            rows += NIBBLE_ZERO
            pairs = rows[:, ::2] | rows[:, 1::2] << 4
            rows = np.stack([pairs[:, byte::4] for byte in range(4)], axis=-1)
        given = [scales, zero_points] if self.zero_points else [scales]
        heads = [x.astype(self.scale_dtype).reshape(groups, panels, -1) for x in given]
        target[..., : self.head_bytes] = np.concatenate(heads, 2).view(np.uint8).swapaxes(0, 1)
        target[..., self.head_bytes :] = np.moveaxis(rows, 2, 0).reshape(panels, groups, -1)


FORMATS = {"int8": Format("int8"), "int4": Format("int4", 32)}  # What `quantize` can ask for.
