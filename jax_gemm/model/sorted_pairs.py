"""An indexed product as a ragged one, whose groups are the pairs that share a matrix.

Each matrix of the stack is then read, or written, once in all and not once for each pair. The price
is a sort, and a copy in sorted order of each of the other two buffers.
"""

import dataclasses

from jax_gemm.model.problem import (
    BUFFERS,
    MAX_RAGGED_ROWS,
    Axis,
    Buffer,
    Grouping,
    Problem,
    or_unit,
)


def indexed_buffers(problem: Problem) -> list[Buffer]:
    are_indexed = (problem.a.is_indexed, problem.b.is_indexed, problem.sums_pairs)
    return [buffer for buffer, is_indexed in zip(BUFFERS, are_indexed, strict=True) if is_indexed]


def as_ragged(problem: Problem) -> Problem | None:
    """None unless just one buffer is indexed, and its matrices must repeat.

    The stack is b or the result, so the product is transposed if the indices are a's.
    """
    indexed = indexed_buffers(problem)
    if len(indexed) != 1:
        return None
    pairs, stack = problem.pairs, problem.batch[BUFFERS.index(indexed[0])]
    if indexed == ["a"]:
        problem, stack = problem.transposed(), stack.swapped()
    m, n, k = problem.m.size, problem.n.size, problem.k_size
    rows = pairs * (k if problem.sums_pairs else m)
    if not 1 < stack.size < pairs or rows >= MAX_RAGGED_ROWS:
        return None
    if problem.sums_pairs:
        axes = Axis(m, 1, 0, n), Axis(n, 0, 1, 1), Axis(rows, m, n, 0)
    else:
        axes = Axis(rows, k, 0, n), Axis(n, 0, problem.n.b, 1), Axis(k, 1, problem.k[0].b, 0)
    return dataclasses.replace(
        problem,
        batch=(stack,),
        m=or_unit(axes[0]),
        n=or_unit(axes[1]),
        k=(or_unit(axes[2]),),
        a=problem.a._replace(position=0, is_indexed=False),
        b=problem.b._replace(position=1, is_indexed=False),
        highest=problem.highest or 1 in (m, n, k),  # XLA never multiplies a vector as TF32
        indexing=None,
        grouping=Grouping(problem.sums_pairs),
    )


def is_sorted(taken: Problem | None, written: Problem) -> bool:
    """Whether a candidate's problem is `as_ragged` of the one that was written."""
    return bool(taken and taken.grouping and written.indexing)


def copied_buffers(ragged: Problem) -> tuple[Buffer, Buffer]:
    return ("a", "b") if ragged.sums_groups else ("a", "c")
