"""Prints the share of the multiply units' limit that the tiles' inner loops reach, by llvm-mca.

It compiles for the core that NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name. Its argument is llvm-mca.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.arm.cross import TRIPLE, CrossCompiler

# isort: split
from engines.cpu.arithmetic import arithmetic_for
from engines.cpu.costs import TYPICAL_RATES
from engines.cpu.machine import TARGET
from engines.cpu.microkernels.fetching import at_leisure
from engines.cpu.microkernels.neon import tile_for

ITERATIONS = 500
LOOP = re.compile(r"^(\.LBB\w+):\n(?:\t.*\n)*?\tb\.\w+\t\1\n", re.MULTILINE)
MULTIPLY = re.compile(r"^\t(fmla|\w+dot|\w+mmla)\t.*\n", re.MULTILINE)


def simulate(mca, assembly):
    """The cycles of one pass, and the fewest that the busiest unit would allow."""
    options = f"-mtriple={TRIPLE}", f"-mcpu={TARGET[1]}", f"-iterations={ITERATIONS}"
    report = subprocess.check_output([mca, *options], input=assembly, text=True)
    total, least = (re.search(rf"{x}: +(\S+)", report)[1] for x in ("Total Cycles", "RThroughput"))
    return int(total) / ITERATIONS, float(least)


def inner_loops(dtype):
    """The unrolled loops of a whole tile: for rows of A that are adjacent, and that lie apart."""
    arithmetic = arithmetic_for(dtype)
    with tempfile.TemporaryDirectory() as folder:
        tile = tile_for(arithmetic)(arithmetic, at_leisure(arithmetic, TYPICAL_RATES))
        loops = [x[0] for x in LOOP.finditer(CrossCompiler(Path(folder)).assembly(tile))]
    most = max(len(MULTIPLY.findall(loop)) for loop in loops)
    across, along = (loop for loop in loops if len(MULTIPLY.findall(loop)) == most)
    return {"across": across, "along": along}


def main(mca):
    print("dtype instruction loads_of_a percent spills")
    for dtype in ("float32", "float64", "bfloat16", "uint8", "int8"):
        for way, loop in inner_loops(dtype).items():
            multiplies = "".join(each[0] for each in MULTIPLY.finditer(loop))
            share = simulate(mca, multiplies)[1] / simulate(mca, loop)[0]
            print(dtype, MULTIPLY.search(loop)[1], way, f"{100 * share:.1f}", loop.count("[sp"))


if __name__ == "__main__":
    main(sys.argv[1])
