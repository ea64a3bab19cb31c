"""What `accelerate` takes for a chain of small products, and that the chain means the same."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import native
from chain_support import (
    CASES,
    assert_equal_trees,
    chains_in,
    covariance,
    in_a_loop,
    lengths_of,
    traces,
)
from jax import lax
from support import gaussian, lowered_text, operations, spec

import jax_gemm
from jax_gemm.lowering.host_epilogue import evaluate
from jax_gemm.model.chain import MAX_PRODUCTS
from jax_gemm.rewriting.chains import finding

STACK = spec("float32", 4096, 4, 4)


def offsets(walk):
    """Of each element in turn, for (size, stride) pairs."""
    return functools.reduce(
        lambda outer, axis: np.add.outer(outer, axis[1] * np.arange(axis[0])).ravel(),
        walk,
        np.zeros(1, int),
    )


def interpreted(chain, arrays, results):
    """What the kernel is to compute, in JAX. A slot is an array of members by elements."""

    def places(array):
        walk = [*zip(chain.batch, array.batch_strides, strict=True), *array.axes]
        return offsets(walk).reshape(chain.members, -1)

    def by_k(factor):
        slot = chain.slots[factor.slot]
        matrices = held[factor.slot].reshape(-1, slot.lines, slot.length)
        matrices = matrices.conj() if factor.conjugated else matrices
        return matrices if factor.k_major else matrices.mT

    held = {x.slot: jnp.ravel(y)[places(x)] for x, y in zip(chain.operands, arrays, strict=True)}
    for stage in chain.stages:
        formula, elements = stage.formula, chain.slots[stage.target].elements
        shape = (chain.members, elements * stage.terms)
        product = jnp.zeros(shape)
        if stage.factors:
            product = jnp.einsum("bik,bjk->bij", *map(by_k, stage.factors)).reshape(shape)
        reads = zip(stage.sources, formula.operands, strict=True)
        operands = [held[slot][:, offsets(x.walk)] for slot, x in reads]
        whole = tuple(x._replace(walk=((math.prod(shape), 1),)) for x in formula.operands)
        (terms,) = evaluate(formula._replace(operands=whole), [product], operands)
        held[stage.target] = terms.reshape(-1, elements, stage.terms).sum(-1, terms.dtype)
    return [
        jnp.zeros(y.size, y.dtype).at[places(x)].set(held[x.slot]).reshape(y.shape)
        for x, y in zip(chain.results, results, strict=True)
    ]


@pytest.fixture
def interpreted_chains(monkeypatch):
    """Runs each chain by its description, which the GPU's tests hold the kernel to."""
    chains = []

    def chained(chain, _, arrays, results):
        chains.append(chain)
        return interpreted(chain, arrays, results)

    monkeypatch.setattr(finding, "chained", chained)
    return chains


def lengths(function, *operands):
    return lengths_of(chains_in(native(function, "tiny"), *operands))


@pytest.mark.parametrize("name", CASES)
def test_a_chain_means_what_its_equations_do(interpreted_chains, name):
    case = CASES[name]
    operands = case.operands()
    actual = jax.jit(native(case.function))(*operands)
    assert [len(x.products) for x in interpreted_chains] == case.products
    assert_equal_trees(actual, jax.jit(case.function)(*operands))


@pytest.mark.parametrize("name", ["covariance", "several results", "a loop", "forces"])
def test_without_a_gpu_the_products_run_one_by_one(name):
    function, operands = CASES[name].function, CASES[name].operands()
    assert_equal_trees(jax.jit(native(function))(*operands), jax.jit(function)(*operands))


def test_what_is_too_long_for_one_launch_is_cut(interpreted_chains):
    def powers(x, w):
        for _ in range(MAX_PRODUCTS + 3):
            x = jnp.tanh(x @ w)
        return x

    operands = [gaussian((1024, 3, 3), "float64", seed) for seed in (0, 1)]
    actual = jax.jit(native(powers))(*operands)
    assert [len(x.products) for x in interpreted_chains] == [MAX_PRODUCTS, 3]
    np.testing.assert_allclose(actual, powers(*operands), atol=1e-9)


def test_steps_past_the_budget_end_a_chain(target):
    def wavy(a, b):
        return jnp.sin(jnp.cos(jnp.tan(a @ b @ a @ b))) @ a

    assert lengths(wavy, STACK, STACK) == [2]


def test_only_the_launch_is_left_of_the_program(target):
    text = lowered_text(native(covariance), STACK, STACK, STACK)
    assert operations(text) == ["jax_gemm_tiny"]


def test_a_formula_after_a_product_takes_no_stage_of_its_own(target):
    (choice,) = chains_in(native(lambda a, b: (a @ b @ a).mT + b), STACK, STACK)
    assert len(choice.problem.chain.stages) == 2


def test_a_block_takes_members_that_lie_side_by_side(target):
    case = CASES["nested vmaps"]
    (choice,) = chains_in(native(case.function, "tiny"), *case.specs())
    assert choice.problem.chain.results[0].batch_strides == (9 * 2**20, 9)


def test_a_gradient_stores_no_intermediate(target):
    case = CASES["forces"]
    (choice,) = chains_in(native(case.function), *case.specs())
    chain = choice.problem.chain
    assert sorted(chain.slots[x.slot].elements for x in chain.results) == [1, 9, 9, 9, 9]
    assert chain.moved_bytes == 2**20 * (8 * 72 + 4) + 9  # and the trace's mask


@pytest.mark.parametrize(
    ("function", "operand"),
    [
        pytest.param(lambda a, b: jnp.tanh(a @ b) + a, STACK, id="one product"),
        pytest.param(lambda a, b: (a @ b) @ a, spec("float32", 1000, 4, 4), id="a small batch"),
        pytest.param(lambda a, b: (a @ b) @ a, spec("float32", 4096, 33, 33), id="large matrices"),
        pytest.param(lambda a, b: (a @ b) @ a, spec("int32", 4096, 4, 4), id="integers"),
        pytest.param(lambda a, b: jnp.roll(a @ b, 1, 0) @ a, STACK, id="other members"),
        pytest.param(lambda a, b: (a @ b).sum(0) @ a, STACK, id="a sum over the batch"),
        pytest.param(lambda a, b: (a @ b.T) * (b @ a.T), spec("float32", 64, 4), id="no batch"),
    ],
)
def test_what_is_no_chain(target, function, operand):
    assert chains_in(native(function), operand, operand) == []


def test_a_product_with_an_algorithm_of_xla_ends_a_chain(target):
    def function(a, b):
        return jnp.matmul(a @ b @ a, b, precision=lax.DotAlgorithmPreset.BF16_BF16_F32_X3)

    big = spec("float32", 2**20, 4, 4)
    assert lengths_of(chains_in(jax_gemm.accelerate(function), big, big)) == [2]


@pytest.mark.filterwarnings("ignore:Casting complex values to real")
def test_a_real_product_of_a_complex_operand_ends_a_chain(target):
    def function(a, b):
        numbers = (((2,), (1,)), ((0,), (0,)))
        return lax.dot_general(a @ a @ a, b, numbers, preferred_element_type="float64")

    assert lengths(function, spec("complex64", *STACK.shape), STACK) == [2]


def test_an_effect_between_products_keeps_its_place(target):
    def function(a, b):
        x = a @ b
        jax.debug.print("{}", x[0, 0, 0], ordered=True)
        return x @ a

    jaxpr = jax.make_jaxpr(native(function))(STACK, STACK)
    assert "jax_gemm_shortcut" not in str(jaxpr)


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda *x: lax.cond(x[0].sum() > 0, f, f, *x)]
)
def test_a_chain_is_found_inside_other_functions(target, wrap):
    assert set(lengths(wrap(covariance), STACK, STACK, STACK)) == {2}


def test_direct_calls_join_a_chain(target):
    assert lengths(lambda a, b: traces(jax_gemm.matmul(a, b) @ a), STACK, STACK) == [2]


def test_enable_finds_a_chain(target):
    with jax_gemm.enable():
        text = lowered_text(jax.vmap(covariance), *CASES["covariance"].specs())
    assert operations(text) == ["jax_gemm_tiny"]


def in_a_while_loop(f, p, q):
    return lax.while_loop(lambda p: p[0, 0, 0] < 9, lambda p: covariance(f, p, q), p)


@pytest.mark.parametrize("loop", [in_a_loop, in_a_while_loop])
def test_a_loop_updates_what_it_carries_in_place(target, loop):
    assert "operand_index = 2" in lowered_text(native(loop), STACK, STACK, STACK)
    assert "operand_index" not in lowered_text(native(covariance), STACK, STACK, STACK)


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.grad(lambda *x: f(*x).sum(), (0, 1, 2)),
        lambda f: lambda *x: jax.jvp(f, x, x),
        lambda f: lambda *x: jax.vmap(f)(*(jnp.stack([y, -y]) for y in x)),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_a_transformation_outside_accelerate_is_right(transform):
    operands = CASES["covariance"].operands()
    actual = jax.jit(transform(native(covariance)))(*operands)
    assert_equal_trees(actual, jax.jit(transform(covariance))(*operands))
