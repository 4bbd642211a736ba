"""Stored weights beside oneDNN, onnxruntime and NumPy: `python -m benchmarks.layers [SECTION …]`.

It needs the extra `peers`. Up to M = 16 every contender rotates through matrices that outgrow L3.
"""

import argparse
import json
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from rich.table import Table

from benchmarks import prepared_peers as peers
from benchmarks.cpu import operands, ours
from benchmarks.figures import report
from benchmarks.formats import FORMATS
from benchmarks.peak import bandwidth_timers, peak_timer
from benchmarks.peers import give_numpy_its_best, hold_to_avx2, is_held_to_avx2
from benchmarks.turns import SETTLE_SECONDS, Timer, console, take_turns
from engines.calibration.timing import random_array
from engines.cpu.engine import CpuEngine
from engines.ops.configs import BlockScaledGemm, Config, Gemm, GemmLowp
from engines.ops.dtypes import Array
from engines.ops.request import TensorSpec
from engines.runtime import Runtime, default_cache_dir

LAYERS = {  # N and K.
    "BERT": [(768, 768), (3072, 768)],
    "GPT-2": [(4800, 1600), (1600, 6400)],
    "Llama": [(4096, 4096), (11008, 4096)],
    "ResNet": [(1000, 2048)],
    "odd": [(1203, 777)],
}
ROWS = {"M = 1": [1], "M = 4 to 16": [4, 16], "M ≥ 64": [64, 384]}
TARGETS = {"M = 4 to 16": 1.25, "M ≥ 64": 1.0}
CONVOLUTIONS = {  # An image's side, its channels and their groups; and the target.
    "ResNet-50's 3×3": ([(56, 64, 1), (28, 128, 1), (14, 256, 1), (7, 512, 1)], 0.9),
    "ResNeXt-50's grouped": ([(56, 128, 32), (28, 256, 32), (14, 512, 32), (7, 1024, 32)], 0.5),
    "MobileNet's depthwise": ([(112, 32, 32), (56, 144, 144), (14, 576, 576)], 0.5),
}
L3_MULTIPLE = 3
NARROW = {  # How many times smaller than float32, and the target for how many times as fast.
    "quantize int8": (4, 3), "quantize int4": (7, 5), "int8 by column": (4, 3),
    "uint8 by 128 × 1": (4, 3), "e4m3 by 128 × 128": (4, 2), "e5m2 by column": (4, 2),
}  # fmt: skip


class Bench:
    def __init__(self, models: list[str]) -> None:
        self.sizes = [size for model in models for size in LAYERS[model]]
        self.engine = CpuEngine(default_cache_dir())
        self.runtime = Runtime([self.engine])
        self.points: list[dict[str, object]] = []  # For the roofline.
        torch.set_num_threads(self.engine.thread_pool.size)
        console.print(f"{self.engine.device}; {give_numpy_its_best(self.engine.thread_pool.size)}")

    def copies(self, b: Array, m: int = 1, shrink: int = 1) -> list[Array]:
        wanted = L3_MULTIPLE * self.engine.caches.l3 * shrink
        # They differ, or onnxruntime would multiply by just one.
        return [np.roll(b, shift) for shift in range(1 + (wanted // b.nbytes if m <= 16 else 0))]

    def ours(
        self, config: Config, a: Array, weights: list[Array], form: str = "float32", **others: Array
    ) -> Timer:
        """With the `form` float32, the weights stay as they are."""
        timers = []
        for b, block in map(FORMATS[form], weights):
            own = BlockScaledGemm(**dict(config), b_block=block) if block else config
            self.runtime.run(own, a=a, **b, **others)
            timers.append(ours(self.runtime, own, {"a": a, **b, **others}))
        return lambda: sum(timer() for timer in timers) / len(timers)

    def share_of_bandwidth(self, timer: Timer, size: int) -> float:
        """Of the fastest reader's. Turns are brief, since the bandwidth changes within a second."""
        time.sleep(SETTLE_SECONDS)
        timers = {"ours": timer} | bandwidth_timers(self.engine, size)
        seconds = take_turns(timers, rounds=31, turn=0, settle=0, shuffled=True)
        ours = seconds.pop("ours")
        return min(seconds.values()) / ours

    def stored(self, dtype: str) -> None:
        config, b_dtype = (GemmLowp(), "int8") if dtype == "uint8" else (Gemm(), dtype)
        if not (rivals := peers.peers_for(dtype)):
            console.print(f"No peer multiplies {dtype} on this CPU")
            return
        names = "ours", *rivals
        settle = SETTLE_SECONDS / (1 if "NumPy" in rivals else 2)  # The others spin for less.
        table = Table("M×N×K", *names, "× fastest", "of roofline", title=f"{dtype}, G op/s")
        ratios, bandwidths, reading = defaultdict(list), [], {}
        for group, (m, n, k) in _layer_shapes(self.sizes):
            a, b = operands(m, n, k, dtype, b_dtype).values()
            weights, operations = self.copies(b, m), 2 * m * n * k
            timers = {"ours": self.ours(config, a, weights)}
            timers |= {name: peer(a, weights) for name, peer in rivals.items()}
            timers["peak"] = peak_timer(self.engine, operations, dtype)
            seconds = take_turns(timers, rounds=9, turn=0.03, settle=settle)
            if m == 1:
                bandwidths.append(self.share_of_bandwidth(timers["ours"], b.nbytes))
                reading[n, k] = bandwidths[-1] * seconds["ours"]
            seconds["memory"] = reading[n, k]
            ratios[group].append(min(seconds[name] for name in rivals) / seconds["ours"])
            floor = max(seconds["peak"], seconds["memory"] * (m <= 16))
            rates = {name: operations / each / 1e9 for name, each in seconds.items()}
            self.points.append({"dtype": dtype, "shape": (m, n, k), "bytes": b.nbytes, **rates})
            table.add_row(
                f"{m}×{n}×{k}", *(f"{rates[name]:.1f}" for name in names),
                f"{ratios[group][-1]:.2f}", f"{floor / seconds['ours']:.0%}",
            )  # fmt: skip
        console.print(table)
        report(f"{dtype}, M = 1, share of the bandwidth", geometric_mean(bandwidths), 0.9)
        for group, each in ratios.items():
            report(f"{dtype}, {group}", geometric_mean(each), TARGETS.get(group, 0.9))
        if is_held_to_avx2():
            report(
                f"{dtype}, all shapes",
                geometric_mean(x for each in ratios.values() for x in each),
                0.95,
            )
        report(f"{dtype}, the worst shape", min(map(min, ratios.values())), 0.9)

    def weights(self) -> None:
        shrinks = {"float32": 1} | {name: shrink for name, (shrink, _) in NARROW.items()}
        for side in (4096, 8192):
            a, b = operands(1, side, side).values()
            seconds = take_turns({
                name: self.ours(Gemm(), a, self.copies(b, shrink=shrink), name)
                for name, shrink in shrinks.items()
            }, rounds=41, turn=0, settle=0, shuffled=True)  # fmt: skip
            _show(f"1×{side}×{side}, weights well past L3", seconds)
            for name, (_, target) in NARROW.items():
                ratio = seconds["float32"] / seconds[name]
                label = name.removeprefix("quantize ")
                report(f"Weight-only `{label}`, 1 × {side}², over float32", ratio, target)

    def fused(self) -> None:
        config, ratios = Gemm.model_validate({"gemm_info": {"activation": "gelu"}}), []
        for m, n, k in [(128, 3072, 768), (384, 3072, 768), (512, 4096, 1024), (100, 1203, 777)]:
            (a, b), bias = operands(m, n, k).values(), random_array(TensorSpec("float32", (n,)))
            seconds = take_turns({
                "ours": self.ours(config, a, [b], bias=bias),
                "oneDNN": peers.onednn_products(a, [b], bias),
                "onnxruntime": peers.onnxruntime_products(a, [b], bias),
            }, rounds=15)  # fmt: skip
            ratios.append(_show(f"{m}×{n}×{k} with bias and GELU", seconds))
        report("float32 with bias and GELU", geometric_mean(ratios), 1.1)

    def convolutions(self) -> None:
        for title, (layers, target) in CONVOLUTIONS.items():
            ratios = []
            for count, (side, channels, groups) in product((1, 8), layers):
                info = {"convolution": {"padding": [1] * 4, "groups": groups}}
                shapes = (count, side, side, channels), (3, 3, channels // groups, channels)
                images, filters = (random_array(TensorSpec("float32", x)) for x in shapes)
                timers = {"ours": self.ours(Gemm(gemm_info=info), images, [filters])}
                seconds = take_turns(timers | {"oneDNN": peers.onednn_convolution(images, filters)})
                ratios.append(_show(f"3×3 over {list(images.shape)} in {groups} groups", seconds))
            report(f"{title} convolutions, over oneDNN", geometric_mean(ratios), target)

    def batch(self) -> None:
        arrays = {name: random_array(TensorSpec("float32", (10_000, 16, 16))) for name in "ab"}
        timers = {"ours": ours(self.runtime, Gemm(), arrays), "bmm": peers.torch_batch(**arrays)}
        report(
            "10,000 products of 16³, over `torch.bmm`",
            _show("10,000 products of 16³", take_turns(timers)),
            1.5,
        )


def _layer_shapes(sizes: list[tuple[int, int]]) -> Iterator[tuple[str, tuple[int, int, int]]]:
    return ((group, (m, *size)) for group, rows in ROWS.items() for m in rows for size in sizes)


def _show(title: str, seconds: Mapping[str, float]) -> float:
    """Return the first contender's speed over the fastest of the others."""
    console.print(
        f"{title}: " + ", ".join(f"{x} {each * 1e3:.3f} ms" for x, each in seconds.items())
    )
    first, *others = seconds.values()
    return min(others) / first


def main() -> None:
    sections = {x: partial(Bench.stored, dtype=x) for x in ("float32", "bfloat16", "uint8")}
    sections |= {
        x.__name__: x for x in (Bench.weights, Bench.fused, Bench.convolutions, Bench.batch)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections), metavar="|".join(sections))
    parser.add_argument("--json", type=Path, help="write the points that benchmarks.roofline draws")
    parser.add_argument("--models", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--avx2", action="store_true", help="hold all contenders to AVX2")
    arguments = parser.parse_args()
    if arguments.avx2:
        hold_to_avx2()
    bench = Bench(arguments.models)
    for name in arguments.sections:
        sections[name](bench)
    if arguments.json:
        arguments.json.write_text(
            json.dumps({"device": bench.engine.device, "points": bench.points})
        )


if __name__ == "__main__":
    main()
