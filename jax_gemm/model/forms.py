"""The forms that a region's product can take, by what a kernel reads in place of an operand."""

from jax_gemm.model import narrow_forms
from jax_gemm.model.problem import Problem
from jax_gemm.model.region import Region


def forms(problem: Problem, region: Region) -> list[Problem]:
    """The fewest bytes first: codes before values, and then gathered rows before a stored copy."""
    listed = []
    for form in (*narrow_forms.forms(problem, region), problem):
        if region.gather and not form.narrow(region.gather.buffer):
            listed.append(form.with_grouping(gather=region.gather))
        listed.append(form)
    return listed
