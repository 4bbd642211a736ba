"""Draws what `benchmarks.tensor_cores --json` measured: `python -m benchmarks.bars IN OUT.svg`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

COLORS = {"ours": "#0b62d6", "torch": "#9ca3af"}


def draw(axes: plt.Axes, dtype: str, points: list[list], shapes: list[list[int]]) -> None:
    places = np.array([shapes.index(shape) for shape, *_ in points])
    rates = np.array([2e-12 * np.prod(shape) / np.array(seconds) for shape, *seconds in points])
    for offset, (name, color), each in zip((-0.2, 0.2), COLORS.items(), rates.T, strict=True):
        axes.barh(places + offset, each, 0.4, color=color, label=name)
    axes.set(xlabel="T op/s")
    axes.set_title(dtype, fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measured", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    measured = json.loads(arguments.measured.read_text())
    shapes = [shape for shape, *_ in max(measured.values(), key=len)]
    plt.rcParams["svg.fonttype"] = "none"
    figure, (row,) = plt.subplots(
        1, len(measured), figsize=(2.5 * len(measured), 4), sharey=True, squeeze=False
    )
    for axes, (dtype, points) in zip(row, measured.items(), strict=True):
        draw(axes, dtype, points, shapes)
    row[0].set_yticks(range(len(shapes)), ["×".join(map(str, each)) for each in shapes])
    row[0].invert_yaxis()
    figure.legend(*row[0].get_legend_handles_labels(), frameon=False, loc="upper left", ncols=2)
    figure.savefig(arguments.picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
