"""A product of one column, as its transpose: a product of one row, whose result has the same bytes.

A then takes the place of B, which is the operand that `gemv` reads at the speed of memory.
"""

from dataclasses import replace

from engines.ops.problem import GemmProblem, IntegerEpilogue

FEWEST_ROWS = 8  # As columns, fewer would be read one at a time.


def can_flip(problem: GemmProblem) -> bool:
    fewest = 2 if problem.a.transposed else FEWEST_ROWS
    return problem.n == 1 and problem.m >= fewest and not (problem.b.quantize or problem.top_k)


def flipped(problem: GemmProblem) -> GemmProblem:
    """Its bias, multiplier and shift still have one element, for all of the new columns."""
    epilogue = problem.epilogue
    if isinstance(epilogue, IntegerEpilogue):
        of_a, of_b = epilogue.a_zero_point, epilogue.b_zero_point
        epilogue = replace(epilogue, a_zero_point=of_b, b_zero_point=of_a)
    elif c := epilogue.c:
        epilogue = replace(epilogue, c=replace(c, rows=1, columns=c.rows))
    a = replace(problem.b, rows=1, columns=problem.k, transposed=False)
    b = replace(problem.a, transposed=not problem.a.transposed)
    return replace(problem, m=1, n=problem.m, a=a, b=b, epilogue=epilogue, constant_b=False)


def flipped_box(box: tuple[int, int, int]) -> tuple[int, int, int]:
    batches, rows, columns = box
    return batches, columns, rows
