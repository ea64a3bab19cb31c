"""What holds for every family in the registry."""

import dataclasses

import pytest
from support import KERNELS, check_matmul, dense_problem, each_implementation, usual_dtype

from jax_gemm.families import FAMILIES
from jax_gemm.model.device import TARGETS
from jax_gemm.model.problem import Scaling
from jax_gemm.routing.request import Pinned
from jax_gemm.routing.tunings import as_stored

SHAPES = {"tiny": (999, 12, 9, 20), "skinny": (1, 6, 300, 20_000)}


def shape_for(name):
    return SHAPES.get(name, (2, 264, 280, 2200))


def test_a_feature_that_is_not_declared_is_refused():
    family = dataclasses.replace(FAMILIES["naive"], features=set())
    problem, device = dense_problem("float32", 4, 4, 4), TARGETS["sm_90"]
    assert family.obstacle(problem, device) is None
    scaled = dataclasses.replace(problem, scaling=Scaling(False, False))
    assert family.obstacle(scaled, device) == "it takes no alpha and beta"


@pytest.mark.parametrize("name", KERNELS)
def test_a_tuning_file_tells_the_configurations_apart(name):
    batch, *sizes = shape_for(name)
    problem = dense_problem(usual_dtype(name), *sizes, batch)
    legal = FAMILIES[name].configurations(problem, TARGETS["sm_90"])
    assert len({str(as_stored(x)) for x in legal}) == len(legal) > 0


@each_implementation(("tiny", "skinny", "hopper", "mma", "split", "residue", "simt"))
@pytest.mark.parametrize("rank", [1, 2, 5])
def test_the_configurations_after_the_first_are_right_too(implementation, rank):
    batch, m, n, k = shape_for(implementation)
    pinned = Pinned(implementation, lambda legal: legal[rank % len(legal)])
    check_matmul(pinned, (batch, m, k), (batch, k, n), usual_dtype(implementation))
