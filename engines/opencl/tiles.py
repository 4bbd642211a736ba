"""The tiles of `tiled`, as data: by device name, else by vendor, else a default."""

from typing import NamedTuple

from engines.opencl.device import Device
from engines.ops.dtypes import DTYPES


class Tile(NamedTuple):
    """kernels/tiled.cl says what each size must divide."""

    m: int
    n: int
    k: int
    item_m: int
    item_n: int
    registers: int | None = None  # NVIDIA only: a cap that lets more groups share a unit.

    @property
    def name(self) -> str:
        return f"{self.m}x{self.n}x{self.k}/{self.item_m}x{self.item_n}"

    @property
    def threads(self) -> int:
        return self.m // self.item_m * (self.n // self.item_n)

    def fits(self, device: Device, accumulator: str) -> bool:
        size = DTYPES[accumulator].size
        local_bytes = (2 * self.k + 1) * (self.m + self.n + 8) * size
        return (
            self.threads <= device.max_threads
            and local_bytes <= device.local_bytes
            and self.item_m * self.item_n * size <= MAX_SUM_BYTES
        )


MAX_SUM_BYTES = 512  # Half of the registers that a work-item can have on any GPU.

SMALLEST = Tile(32, 32, 8, 4, 4)  # It fits every device, and compiles quickest.

# Each list runs from the tile with the best rate to those that fill a GPU with less work.
TILES: dict[str, tuple[Tile, ...]] = {
    "nvidia": (
        Tile(64, 128, 16, 8, 8, registers=168),
        Tile(128, 128, 8, 8, 8, registers=128),
        Tile(32, 64, 32, 4, 4),
        Tile(32, 32, 16, 4, 4),
    ),
    "cpu": (SMALLEST,),
    "default": (Tile(128, 128, 8, 8, 8), Tile(64, 64, 16, 4, 4), SMALLEST),
}


def tiles_for(device: Device) -> tuple[Tile, ...]:
    keys = device.name, "cpu" if device.is_cpu else device.vendor, "default"
    return next(TILES[key] for key in keys if key in TILES)
