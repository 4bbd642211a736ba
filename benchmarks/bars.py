"""Draws what `benchmarks.tensor_cores --json` measured: `python -m benchmarks.bars IN OUT.svg`."""

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.drawing import panels, read_arguments

COLORS = {"ours": "#0b62d6", "torch": "#9ca3af"}


def draw(axes: plt.Axes, dtype: str, points: list[list], shapes: list[list[int]]) -> None:
    places = np.array([shapes.index(shape) for shape, *_ in points])
    rates = np.array([2e-12 * np.prod(shape) / np.array(seconds) for shape, *seconds in points])
    for offset, (name, color), each in zip((-0.2, 0.2), COLORS.items(), rates.T, strict=True):
        axes.barh(places + offset, each, 0.4, color=color, label=name)
    axes.set(xlabel="T op/s")
    axes.set_title(dtype, fontsize=10)


def main() -> None:
    measured, picture = read_arguments(__doc__)
    shapes = [shape for shape, *_ in max(measured.values(), key=len)]
    figure, row = panels(len(measured), 2.5, 4)
    for axes, (dtype, points) in zip(row, measured.items(), strict=True):
        draw(axes, dtype, points, shapes)
    row[0].set_yticks(range(len(shapes)), ["×".join(map(str, each)) for each in shapes])
    row[0].invert_yaxis()
    figure.legend(*row[0].get_legend_handles_labels(), frameon=False, loc="upper left", ncols=2)
    figure.savefig(picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
