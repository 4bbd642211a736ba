"""What the scripts that draw share: their command line, and a row of panels."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt


def read_arguments(description: str) -> tuple[Any, Path]:
    """What was measured, and where its picture goes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("measured", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    return json.loads(arguments.measured.read_text()), arguments.picture


def panels(count: int, width: float, height: float) -> tuple[plt.Figure, list[plt.Axes]]:
    """Each has that many inches, and they share their y axis."""
    plt.rcParams["svg.fonttype"] = "none"
    figure, (row,) = plt.subplots(
        1, count, figsize=(width * count, height), sharey=True, squeeze=False
    )
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, list(row)
