"""Draws what `benchmarks.layers --json` measured: `python -m benchmarks.roofline IN OUT.svg`."""

from statistics import median

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.drawing import panels, read_arguments

STYLES = {
    "ours": ("#0b62d6", "o"),
    "oneDNN": ("#d97706", "s"),
    "onnxruntime": ("#15803d", "^"),
    "NumPy": ("#6b7280", "v"),
}


def draw(axes: plt.Axes, dtype: str, points: list[dict]) -> None:
    intensity = np.array([2 * np.prod(each["shape"]) / each["bytes"] for each in points])
    bandwidth = median(each["memory"] / x for each, x in zip(points, intensity, strict=True))
    peak = median(each["peak"] for each in points)
    xs = [intensity.min() / 2, peak / bandwidth, intensity.max() * 2]
    axes.plot(xs, [xs[0] * bandwidth, peak, peak], color="black", linewidth=1)
    for place, (name, (color, marker)) in enumerate(STYLES.items()):
        if name in points[0]:  # Side by side, or the contenders would hide each other.
            rates, shifted = [each[name] for each in points], intensity * 1.13 ** (place - 1.5)
            axes.scatter(shifted, rates, 14, color, marker=marker, label=name, alpha=0.8, lw=0)
    axes.set(xscale="log", yscale="log", xlabel="operations per byte of B")
    axes.set_title(f"{dtype}: {bandwidth:.0f} GB/s, {peak:.0f} G op/s", fontsize=10)


def main() -> None:
    measured, picture = read_arguments(__doc__)
    points = measured["points"]
    dtypes = list(dict.fromkeys(each["dtype"] for each in points))
    figure, row = panels(len(dtypes), 3.6, 3.4)
    for axes, dtype in zip(row, dtypes, strict=True):
        draw(axes, dtype, [each for each in points if each["dtype"] == dtype])
    row[0].set_ylabel("G op/s")
    row[0].legend(frameon=False, loc="lower right")
    figure.savefig(picture, bbox_inches="tight")


if __name__ == "__main__":
    main()
