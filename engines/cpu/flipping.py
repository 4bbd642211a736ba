"""A product of few columns as its transpose, which has few rows: (A·B)ᵀ = Bᵀ·Aᵀ.

A then takes the place of B, which `gemv` reads at the speed of memory and with no idle lanes.
The epilogue writes each row of sums down a column of the result.
"""

from dataclasses import replace

from engines.ops.gemm_problem import FloatEpilogue, GemmProblem, IntegerEpilogue
from engines.ops.problem import Stack

MOST_COLUMNS = 12  # More fill a tile's vectors well enough.
FEWEST_ROWS = 8  # As columns, fewer would be read one at a time.
FLIPPED_NAMES = {"a": "b", "b": "a", "a_zero_point": "b_zero_point", "b_zero_point": "a_zero_point"}


def can_flip(problem: GemmProblem) -> bool:
    if problem.b.quantize or problem.top_k or "a_scale" in problem.inputs:
        return False
    c = problem.epilogue.c if isinstance(problem.epilogue, FloatEpilogue) else None
    if c and min(c.rows, c.columns) > 1:  # It would have to be read down its columns.
        return False
    return problem.n <= MOST_COLUMNS and problem.m >= max(FEWEST_ROWS, problem.n + 1)


def flipped(problem: GemmProblem) -> GemmProblem:
    """Its bias, multiplier and shift belong to the new rows."""
    epilogue = problem.epilogue
    if isinstance(epilogue, IntegerEpilogue):
        of_a, of_b = epilogue.a_zero_point, epilogue.b_zero_point
        epilogue = epilogue._replace(a_zero_point=of_b, b_zero_point=of_a)
    elif c := epilogue.c:
        epilogue = epilogue._replace(c=c._replace(rows=c.columns, columns=c.rows))
    a, b = _transposed(problem.b), _transposed(problem.a)
    if problem.n == 1:  # A vector needs no copy to be a row.
        a = a._replace(rows=1, columns=problem.k, transposed=False)
    return replace(problem, m=problem.n, n=problem.m, a=a, b=b, epilogue=epilogue, constant_b=False)


def flipped_box(box: tuple[int, int, int]) -> tuple[int, int, int]:
    batches, rows, columns = box
    return batches, columns, rows


def _transposed(stack: Stack) -> Stack:
    return stack._replace(transposed=not stack.transposed)
