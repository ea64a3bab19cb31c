"""The batch of an operand that a pass copies into scratch, with a shared matrix only once."""

from jax_gemm.model.problem import Axis, Buffer, Problem, total_size


def own_axes(problem: Problem, buffer: Buffer) -> list[Axis]:
    """The result's batch, with size 1 where the operand is shared, and its strides as `a`."""
    strides = ((axis.size, axis.stride(buffer)) for axis in problem.batch_loops)
    return [Axis(size if stride else 1, stride, 0, 0) for size, stride in strides]


def matrices(problem: Problem, buffer: Buffer) -> int:
    return total_size(own_axes(problem, buffer))


def counting_axes(problem: Problem) -> list[Axis]:
    """The result's batch, along which a and b count the matrices of the copies."""
    a, b = (
        [total_size(own[at + 1 :]) * bool(axis.a) for at, axis in enumerate(own)]
        for own in (own_axes(problem, "a"), own_axes(problem, "b"))
    )
    return [axis._replace(a=a[at], b=b[at]) for at, axis in enumerate(problem.batch_loops)]


def short_sums(problem: Problem, count: int) -> tuple[int, int]:
    """Of `count` matrices, the first that is in the last chunk of a sum, and its terms."""
    return count - count // problem.chunks, problem.whole_k % problem.k_size or problem.k_size
