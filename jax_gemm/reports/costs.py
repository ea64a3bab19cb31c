"""What the router estimates for a choice, and the memory that its plan takes."""

import math
from typing import NamedTuple

from jax_gemm.model.plan import Repack
from jax_gemm.model.problem import BUFFERS
from jax_gemm.model.sorted_pairs import copied_buffers
from jax_gemm.routing.candidates import Candidate, candidates
from jax_gemm.routing.choice import Choice, Question


class Estimate(NamedTuple):
    """Seconds for one call, with any fused steps and forced copies. None where it is unknown."""

    seconds: float | None = None
    xla_seconds: float | None = None


def costed(question: Question | None) -> list[Candidate]:
    """The candidates, XLA's first, or none where nothing is estimated, as on a CPU."""
    if question is None or not question.device.is_gpu:
        return []
    return candidates(question.region, question.unfused, question.device)


def best_of_ours(question: Question | None) -> Candidate | None:
    return min(costed(question)[1:], key=lambda x: x.seconds, default=None)


def estimate(choice: Choice) -> Estimate:
    if not (listed := costed(choice.question)):
        return Estimate()
    xla, *ours = listed
    if choice.plan is None:
        return Estimate(xla.seconds, xla.seconds)
    own = (x.seconds for x in ours if (x.name, x.problem) == (choice.name, choice.problem))
    return Estimate(next(own, None), xla.seconds)  # a family that runs only when named has none


def copied_bytes(choice: Choice) -> int:
    """The size of the copies that XLA makes, so that the buffers suit the kernel."""
    if choice.plan is None or (problem := choice.problem) is None:
        return 0
    bits = {problem.position(x): problem.stored_bits(x) for x in BUFFERS}
    repacked = sum(_elements(x) * bits[at] // 8 for at, x in choice.plan.repacks.items())
    return repacked + choice.sorts_pairs * sum(map(problem.buffer_bytes, copied_buffers(problem)))


def _elements(repack: Repack) -> int:
    in_padded_lines = math.prod(repack.shape) // repack.line_length * repack.line_pitch
    return in_padded_lines // repack.matrix_length * repack.matrix_pitch
