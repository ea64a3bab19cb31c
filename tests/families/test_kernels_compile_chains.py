"""The kernels of chains compile without spills, and their slots never meet while in use."""

import itertools

import pytest
from accelerate_support import native
from chain_support import CASES, chains_in
from families.test_kernels_compile import compile_cleanly

from jax_gemm.families.tiny.chain_blocking import ranked
from jax_gemm.model.device import TARGETS


def choices_for(name):
    choices = chains_in(native(CASES[name].function, "tiny"), *CASES[name].specs())
    assert choices
    return choices


@pytest.mark.parametrize("name", CASES)
def test_each_case_on_hopper(target, name):
    for choice in choices_for(name):
        compile_cleanly(choice.plan, TARGETS["sm_90"])


@pytest.mark.parametrize("card", ["sm_80", "sm_86", "sm_120"])
@pytest.mark.parametrize("name", ["16-bit tensor cores", "float64 tensor cores", "forces"])
def test_on_other_cards(target, card, name):
    target(card)
    (choice,) = choices_for(name)
    compile_cleanly(choice.plan, TARGETS[card])


def test_a_narrower_result_does_not_widen_the_reads_past_a_chunk(target):
    (choice,) = choices_for("a narrower result")
    arrangements = ranked(choice.problem.chain, TARGETS["sm_90"]).values()
    assert max(x.tilings[-1].tiles.get("kColumnVector", 1) for x in arrangements) == 2


@pytest.mark.parametrize("name", ["several results", "a long trace", "forces"])
def test_no_stage_writes_over_what_is_still_to_be_read_or_stored(target, name):
    (choice,) = choices_for(name)
    chain = choice.problem.chain
    stored = {x.slot for x in chain.results}
    for arrangement in ranked(chain, TARGETS["sm_90"]).values():
        filled = {x.slot for x in chain.operands}
        for number, stage in enumerate(chain.stages):
            read = {slot for x in chain.stages[number:] for slot in x.reads}
            being_stored = {x.target for x in chain.stages[:number][-1:]} & stored
            in_use = (filled & read) | being_stored | {stage.target}
            places = sorted((arrangement.places[x] for x in in_use), key=lambda x: x.start)
            assert all(x.stop <= y.start for x, y in itertools.pairwise(places))
            filled.add(stage.target)
