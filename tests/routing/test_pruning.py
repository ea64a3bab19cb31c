"""The router skips some work and shares some between sizes. Its answers must not show it."""

import dataclasses
import random

import pytest
from support import dense_problem

from jax_gemm.families import FAMILIES, hopper, skinny, tiny
from jax_gemm.families.skinny import threads
from jax_gemm.families.skinny.tile import tile_of, with_few_rows
from jax_gemm.families.tiny import tiling as tiny_tiling
from jax_gemm.families.tiny.runs import runs_of
from jax_gemm.families.wgmma_loop import layout, search
from jax_gemm.model.device import TARGETS, Device
from jax_gemm.model.epilogue import Broadcast, Epilogue, Step
from jax_gemm.model.problem import Axis, Grouping, Indexing, Operand, Problem, Scaling, or_unit
from jax_gemm.model.region import Fate, Origin, Region
from jax_gemm.routing import tunings
from jax_gemm.routing.candidates import candidates
from jax_gemm.routing.choice import choose
from jax_gemm.routing.request import Request

H100 = TARGETS["sm_90"]
HOPPERS = [H100, Device("NVIDIA H20", 90, 78, 227 * 1024), Device("H100 MIG", 90, 15, 227 * 1024)]
DEVICES = [H100, *HOPPERS, TARGETS["sm_80"], TARGETS["sm_120"]]
DTYPES = ["bfloat16", "bfloat16", "float16", "float32", "int8", "complex64"]
SIDES = [1, 3, 8, 24, 40, 64, 72, 128, 129, 256, 520, 1001, 1024, 2048, 4096, 5000, 16384]
KINDS = ["plain", "scaled", "fused", "gated", "gram", "ragged", "indexed"]


def random_epilogue(rng, problem, is_gated):
    dtype = problem.out_dtype
    bias = Broadcast(dtype, ((problem.outputs // problem.n.size, 0), (problem.n.size, 1)))
    added = rng.choice([bias, Broadcast(dtype, ((problem.outputs, 1),))])
    steps = [
        Step("product", dtype),
        Step("product", dtype, number=1) if is_gated else Step("operand", dtype),
        Step(rng.choice(["neg", "tanh", "sin"]), dtype, (0,)),
        Step("mul", dtype, (1, 2)),
    ]
    return Epilogue(tuple(steps), () if is_gated else (added,), rng.choice([(3,), (3, 2)]))


def random_problem(rng, kind):
    """A problem with no epilogue."""
    dtype = rng.choice(DTYPES[:4] if kind in ("fused", "gated") else DTYPES)
    (m, n, k), count = rng.choices(SIDES, k=3), rng.choice([2, 7, 64])
    batch = rng.choice([1, 1, count])
    if kind == "gram":
        return dataclasses.replace(dense_problem(dtype, m, m, k, batch, "b"), gram=True)
    if kind not in ("ragged", "indexed"):
        problem = dense_problem(dtype, m, n, k, batch, rng.choice(["", "", "a", "b"]))
        scaling = Scaling(*rng.choices([False, True], k=3)) if kind == "scaled" else None
        return dataclasses.replace(problem, scaling=scaling, highest=rng.random() < 0.3)
    is_summed = rng.random() < 0.4
    a_row, a_k = (1, m) if kind == "ragged" and is_summed else (k, 1)
    rows, columns, depth = map(
        or_unit, (Axis(m, a_row, 0, n), Axis(n, 0, 1, 1), Axis(k, a_k, n, 0))
    )
    sides = (Operand(at, dtype, is_indexed=kind == "indexed") for at in (0, 1))
    stacks = Axis(count, m * k, 0, 0), Axis(count, 0, k * n, 0), Axis(count, 0, 0, m * n)
    problem = Problem(stacks, rows, columns, (depth,), *sides, dtype)
    if kind == "indexed":
        return dataclasses.replace(problem, indexing=Indexing(count * (1 + is_summed), is_summed))
    groups = stacks[2 if is_summed else 1]
    return dataclasses.replace(problem, batch=(groups,), grouping=Grouping(is_summed))


def random_regions(kind, count):
    """Each with its problem before any epilogue, and with a generator for further choices."""
    rng = random.Random(kind)
    for _ in range(count):
        problem = unfused = random_problem(rng, kind)
        if kind in ("fused", "gated"):
            problem = unfused.with_epilogue(random_epilogue(rng, unfused, kind == "gated"))
        origins = tuple(Origin(problem.buffer_bytes(x), rng.random() < 0.3) for x in "ab")
        yield Region(problem, origins, rng.choice(list(Fate))), unfused, rng


@pytest.mark.parametrize("kind", KINDS)
def test_only_candidates_that_lose_to_xla_are_left_out(kind):
    left_out = 0
    for region, unfused, rng in random_regions(kind, 100):
        device = rng.choice(DEVICES)
        every = candidates(region, unfused, device)
        kept = candidates(region, unfused, device, must_beat_xla=True)
        assert kept == [x for x in every if x in kept]
        assert all(x.cautious_seconds > every[0].seconds for x in every if x not in kept)
        left_out += len(every) - len(kept)
    assert left_out or kind == "ragged"  # XLA's loop over the groups is never short


@pytest.mark.parametrize("kind", KINDS)
def test_each_family_keeps_to_its_least_ratio_to_xla(kind):
    for region, unfused, _ in random_regions(kind, 40):
        for candidate in candidates(region, unfused, H100)[1:]:
            family, problem = FAMILIES[candidate.name], candidate.problem
            ratios = [x.beside_xla for x in family.work(problem, H100) if x.beside_xla is not None]
            least = family.least_beside_xla(problem, H100)
            assert not ratios if least is None else least <= sum(ratios) + 1e-9


def test_tune_meets_the_candidates_that_would_be_left_out():
    problem = dense_problem("float32", 64, 64, 64)
    region = Region.alone(problem)
    assert [x.name for x in candidates(region, problem, H100, must_beat_xla=True)] == ["xla"]
    with tunings.surveying({}) as survey:
        choose(region, H100, Request(None))
    (met,) = survey.met.values()
    assert [x for _, x in met.listed] == candidates(region, problem, H100)


@pytest.mark.parametrize("kind", KINDS)
def test_the_fastest_tiling_is_the_first_of_all(kind):
    checked = 0
    for region, _, rng in random_regions(kind, 60):
        device = rng.choice(HOPPERS)
        if hopper.FAMILY.obstacle(region.problem, device):
            continue
        staged, _ = layout.stage(region.problem)
        assert search.fastest(staged, device) == next(iter(search.ranked(staged, device).items()))
        for alone in search._unclustered(staged, device):
            least = alone.least_cycles / search._ROUNDING
            assert all(least <= x.cycles for x in search._options(staged, 0, alone))
        checked += 1
    assert checked >= 10


@pytest.mark.parametrize("kind", ["plain", "indexed"])
def test_a_skinny_tile_is_divided_as_its_outline_is(kind):
    regions = (x for x, *_ in random_regions(kind, 40))
    problems = [x.problem for x in regions if not skinny.FAMILY.obstacle(x.problem, H100)]
    assert len(problems) >= 10
    for problem in problems:
        tile = tile_of(with_few_rows(problem), H100)
        assert threads.divide(tile, tile.steps) == threads._cheapest(tile, tile.steps)


@pytest.mark.parametrize("kind", ["plain", "indexed"])
def test_tiny_ranks_a_batch_as_it_does_one_matrix(kind):
    regions = (x for x, *_ in random_regions(kind, 300))
    problems = [x.problem for x in regions if not tiny.FAMILY.obstacle(x.problem, H100)][:3]
    assert problems
    for problem in problems:
        small = tiny.as_small_matrices(problem, H100)
        whole = tiny_tiling._ranked(small, runs_of(small), H100)
        assert list(tiny_tiling.ranked(small, H100).items()) == list(whole.items())


def test_a_new_size_of_a_kernel_repeats_no_search():
    def plan_both(size):
        tiny.FAMILY.best_plan(dense_problem("float32", 8, 8, 8, batch=size), H100)
        skinny.FAMILY.best_plan(dense_problem("float32", 4, size, 4), H100)
        return [x.cache_info().misses for x in (tiny_tiling._ranked, threads._cheapest)]

    assert plan_both(4_000_000) == plan_both(5_000_000)
