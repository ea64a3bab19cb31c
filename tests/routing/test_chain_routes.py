"""A chain is one candidate among others, and obeys each kind of request."""

import re

import jax
import jax.numpy as jnp
import pytest
from accelerate_support import native
from chain_support import CASES, chains_in, covariance, decisions_in, lengths_of
from jax import P
from meshes import each_kind, make_mesh
from support import ROOT, spec

import jax_gemm
from jax_gemm.routing import tunings
from jax_gemm.routing.tuning_file import Tuning

pytestmark = pytest.mark.usefixtures("target")

STACKS = CASES["covariance"].specs()
KEY = (
    "float32 float32 float32 b=1048576:36,36,36 m=6:6,0,6 n=6:0,1,1 k=6:1,6,0 "
    "chain=6x6x6,6x6x6 from=150994944,150994944,150994944 into=150994944"
)


def routes(function, *operands):
    each = decisions_in(function, *(operands or STACKS))
    return ["chain" if x.problem and x.problem.chain else x.name for x in each]


@pytest.mark.parametrize("name", ["covariance", "plaquettes", "a loop", "a gradient", "forces"])
def test_the_default_takes_a_large_batch_in_one_launch(name):
    case = CASES[name]
    assert routes(jax_gemm.accelerate(case.function), *case.specs()) == ["chain"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("side", [2, 5, 8, 16])
def test_so_it_does_in_each_type_and_size(dtype, side):
    stack = spec(dtype, 2**18, side, side)
    assert routes(jax_gemm.accelerate(covariance), stack, stack, stack) == ["chain"]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        pytest.param(covariance, [(1024, 6, 6)] * 3, id="a few microseconds"),
        pytest.param(
            jax.vmap(lambda a, x: x @ a @ x), [(2**20, 3, 3), (2**20, 3)], id="one loop of XLA's"
        ),
        pytest.param(
            lambda x, w: jnp.tanh(x @ w) @ w, [(2**20, 32), (32, 32)], id="one tall matrix"
        ),
    ],
)
def test_the_default_declines_a_chain_that_gains_nothing(function, shapes):
    operands = [spec("float32", *shape) for shape in shapes]
    assert chains_in(native(function, "tiny"), *operands)
    assert not chains_in(jax_gemm.accelerate(function), *operands)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"implementation": "native"}, ["chain"]),
        ({"implementation": "tiny"}, ["chain"]),
        ({"implementation": "simt"}, ["simt", "simt"]),
        ({"implementation": "xla"}, ["xla", "xla"]),
        ({"batch_invariant": True}, ["tiny", "tiny"]),
    ],
)
@pytest.mark.parametrize("inner", [lambda x: x, jax_gemm.accelerate], ids=["alone", "outer"])
def test_a_request_is_obeyed(options, expected, inner):
    assert routes(jax_gemm.accelerate(inner(covariance), **options)) == expected


def test_a_product_that_names_another_family_stays_out():
    def function(f, p, q):
        return jax_gemm.matmul(covariance(f, p, q), q, implementation="simt")

    assert routes(jax_gemm.accelerate(function)) == ["chain", "simt"]


def test_highest_precision_counts_against_xla():
    stack = spec("float32", 2**16, 32, 32)
    assert not chains_in(jax_gemm.accelerate(covariance), stack, stack, stack)
    with jax.default_matmul_precision("highest"):
        assert chains_in(jax_gemm.accelerate(covariance), stack, stack, stack)


@each_kind
def test_on_a_mesh_only_shard_map_has_chains(kind):
    mesh = make_mesh(kind)
    sharded = [x.update(sharding=jax.NamedSharding(mesh, P("x"))) for x in STACKS]
    mapped = jax.shard_map(covariance, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    assert not chains_in(jax_gemm.accelerate(covariance), *sharded)
    (choice,) = chains_in(jax_gemm.accelerate(mapped), *sharded)
    assert choice.problem.chain.members == 2**18


def test_the_key_of_a_chain_never_changes():
    with tunings.surveying({}) as survey:
        assert lengths_of(chains_in(jax_gemm.accelerate(covariance), *STACKS)) == [2]
    assert list(survey.met) == [KEY]


def test_a_tuning_declines_a_chain_or_configures_it():
    with tunings.surveying({KEY: tunings.DECLINED}):
        assert not chains_in(jax_gemm.accelerate(covariance), *STACKS)
    stored = Tuning("tiny", True, {"threads": 256, "matrices": 32, "padding": 1})
    with tunings.surveying({KEY: stored}):
        (choice,) = chains_in(jax_gemm.accelerate(covariance), *STACKS)
    assert (choice.plan.call.threads, choice.plan.call.blocks) == (256, 2**20 // 32)


def test_explain_gives_a_chain_one_row():
    (product,) = jax_gemm.explain(jax_gemm.accelerate(covariance))(*STACKS).products
    assert product.details.startswith("a chain of 2 products with add;")
    assert product.shapes == ", ".join(["float32[1048576,6,6]"] * 3) + " -> float32[1048576,6,6]"
    assert "chain_support.py" in product.source
    assert 0 < 2 * product.seconds < product.xla_seconds


def test_the_example_of_the_page_prints_what_it_says(capsys):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/chains.md").read_text(), re.S)
    exec(example, {})
    assert capsys.readouterr().out == example.split("  # ")[-1]
