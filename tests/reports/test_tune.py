"""`tune`, and the file of its winners."""

import dataclasses
import functools
import json
import re
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, assert_same, chosen, exact, finish, gaussian, integers, spec, start_python

import jax_gemm
from jax_gemm import once
from jax_gemm.families import FAMILIES, host
from jax_gemm.reports.explain import traced_anew
from jax_gemm.reports.tune import Tuner
from jax_gemm.routing import tuning_file, tunings
from jax_gemm.routing.tuning_file import Tuning
from jax_gemm.runtime import timing
from jax_gemm.runtime.extension import native

A, B = integers((6, 5), "float32"), integers((5, 7), "float32")
STORED = ROOT / "tests" / "reports" / "tuning-1.json"


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", str(path := tmp_path / "é" / "tuning.json"))
    once.warn_once.cache_clear()
    yield path
    jax.clear_caches()


@pytest.fixture
def later_is_faster(monkeypatch):
    """The usual route is timed first."""
    monkeypatch.setattr(timing, "kernel_seconds", lambda calls, *_, **__: range(len(calls), 0, -1))


def entries(file):
    return [x for card in json.loads(file.read_text())["cards"].values() for x in card.values()]


def test_a_winner_is_obeyed_at_once_and_cited(file, later_is_faster):
    jitted = jax.jit(jax_gemm.matmul)
    assert "jax_gemm_host" not in jitted.lower(A, B).as_text()
    (product,) = jax_gemm.tune(jax_gemm.matmul)(A, B).products
    assert product.implementation == "host" and str(file) in product.reason
    assert "jax_gemm_host" in jitted.lower(A, B).as_text()
    assert_same(jitted(A, B), exact(A, B))
    assert entries(file) == [
        {"implementation": "host", "fused": False, "configuration": None, "speedup": 2}
    ]
    assert chosen(jax_gemm.matmul, A, B[:, :6]) == ["xla"]
    assert chosen(lambda a, b: jax_gemm.matmul(a, b, implementation="xla"), A, B) == ["xla"]


@pytest.mark.gpu
@pytest.mark.heavy
def test_a_reduction_is_tuned(file):
    best = jax_gemm.accelerate(lambda a, b: (a @ b).argmax(1))
    a, b = integers((2048, 16), "bfloat16"), integers((16, 4096), "bfloat16")
    jax_gemm.tune(best)(a, b)
    assert "reduces=argmax" in file.read_text()
    np.testing.assert_array_equal(jax.jit(best)(a, b), exact(a, b).argmax(1))


def test_a_gain_within_the_noise_changes_nothing(monkeypatch):
    monkeypatch.setattr(timing, "kernel_seconds", lambda calls, *_, **__: [1.005, 1][: len(calls)])
    assert jax_gemm.tune(jax_gemm.matmul)(A, B).products[0].implementation == "xla"


def test_each_distinct_product_is_tuned_once(file, later_is_faster):
    def function(a, b):
        return jax.lax.map(lambda x: x @ b, jnp.stack([a, a])), (2 * a) @ b, (3 * a) @ b, a.T @ a

    jax_gemm.tune(jax_gemm.accelerate(function))(A, B)
    assert len(entries(file)) == 3


def test_a_gain_within_the_noise_keeps_an_earlier_winner(file, monkeypatch, later_is_faster):
    jax_gemm.tune(jax_gemm.matmul)(A, B)
    before = file.read_text()
    monkeypatch.setattr(timing, "kernel_seconds", lambda calls, *_, **__: [1.005, 1][: len(calls)])
    assert jax_gemm.tune(jax_gemm.matmul)(A, B).products[0].implementation == "host"
    assert file.read_text() == before


@pytest.mark.parametrize("implementation", ["native", "host"])
def test_a_winner_that_never_met_xla_leaves_the_default_alone(file, implementation):
    (product,) = jax_gemm.tune(jax_gemm.matmul)(A, B, implementation=implementation).products
    assert product.implementation == "host" and f"among={implementation}" in file.read_text()
    assert chosen(jax_gemm.matmul, A, B) == ["xla"]


def test_a_jitted_gemm_obeys(later_is_faster):
    jitted, c = jax.jit(lambda a, b, c: jax_gemm.gemm(a, b, c, beta=2)), exact(A, B)
    jax_gemm.tune(jitted)(A, B, c)
    assert "jax_gemm_host" in jitted.lower(A, B, c).as_text()


def test_a_product_that_runs_while_tracing_is_still_right_afterwards():
    layer = jax.jit(jax_gemm.accelerate(lambda x: jax.nn.relu(x @ x + 1), implementation="native"))

    def function(x):
        with jax.ensure_compile_time_eval():
            table = layer(np.ones((8, 8), "float32"))
        return jax_gemm.matmul(x, table)

    jax_gemm.tune(function)(x := np.ones((4, 8), "float32"))
    assert_same(jax.jit(function)(x), np.full((4, 8), 72, "float32"))


USES = {
    "alone": lambda product, c: product,
    "masked": lambda product, c: jnp.where(np.tri(*c.shape, dtype=bool), product, -1e9),
    "residual": lambda product, c: product - c,
    "reduced": lambda product, c: (product**2).mean(),
    "largest": lambda product, c: product.argmax(-1),
}


def tuned_on_gaussians(use, dtype):
    a, b = gaussian((64, 300), dtype), gaussian((300, 64), dtype)
    function = jax_gemm.tune(lambda a, b, c: USES[use](jax_gemm.matmul(a, b), c))
    return function(a, b, exact(a, b)).products[0].implementation


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("use", USES)
def test_a_right_result_is_accepted(later_is_faster, use, dtype):
    assert tuned_on_gaussians(use, dtype) == "host"


def cut_hosts_sums(monkeypatch, terms):
    def plan(problem, device, _):
        (k,) = problem.k
        return host.plan(dataclasses.replace(problem, k=(k._replace(size=terms),)), device)

    monkeypatch.setitem(FAMILIES, "host", dataclasses.replace(host.FAMILY, plan=plan))


def test_a_result_that_lacks_one_term_is_passed_over(monkeypatch, later_is_faster):
    cut_hosts_sums(monkeypatch, terms=4)
    with pytest.warns(RuntimeWarning, match="host gives other results for float32, 6x7x5"):
        assert jax_gemm.tune(jax_gemm.matmul)(A, B).products[0].implementation == "xla"


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
@pytest.mark.parametrize("use", USES)
def test_a_wrong_result_is_passed_over(monkeypatch, later_is_faster, use, dtype):
    cut_hosts_sums(monkeypatch, terms=150)
    with pytest.warns(RuntimeWarning, match=f"host gives other results for {dtype}, 64x64x300"):
        assert tuned_on_gaussians(use, dtype) == "xla"


class TunerOfPlans(Tuner):
    """Runs nothing. A program's result is its route, which the test gives a time."""

    def __init__(self, function, *operands):
        def trace():
            traced = traced_anew(function, operands, {})[0]
            lower = functools.partial(traced.lower, lowering_platforms=("cuda",))
            return types.SimpleNamespace(lower=lower), {}

        super().__init__(trace, lambda **_: None)
        self.report = functools.partial(jax_gemm.explain(function), *operands)

    def _compiled(self, held):
        with tunings.surveying(held):
            (product,) = self.report().products
        return lambda _: Ran(product)


class Ran(list):
    def __init__(self, product):
        self.route = product.implementation + " fused" * ("fused" in product.details)


@pytest.mark.parametrize(
    ("dtype", "fastest"),
    [
        *(("float32", x) for x in ("xla", "cublas", "split", "split fused")),
        *(("bfloat16", x) for x in ("xla", "hopper", "hopper fused")),
    ],
)
def test_any_route_can_win_under_an_epilogue(target, monkeypatch, dtype, fastest):
    def seconds(calls, *_, **__):
        return [1 if call().route == fastest else 2 for call in calls]

    monkeypatch.setattr(timing, "kernel_seconds", seconds)
    tuner = TunerOfPlans(jax_gemm.accelerate(gelu_layer), *[spec(dtype, 4096, 4096)] * 2)
    tuner.settle_all({})
    (product,) = tuner.report().products
    assert Ran(product).route == fastest and "`tune`" in product.reason


def test_a_name_gets_its_fastest_configuration(target, later_is_faster):
    hopper = functools.partial(jax_gemm.matmul, implementation="hopper")
    tuner = TunerOfPlans(hopper, *[spec("bfloat16", 4096, 4096)] * 2)
    (usual,) = tuner.report().products
    tuner.settle_all({})
    (product,) = tuner.report().products
    assert product.details != usual.details and "`tune`" in product.reason


def test_nothing_else_times_or_writes(file, monkeypatch):
    monkeypatch.setattr(timing, "kernel_seconds", None)
    assert_same(jax_gemm.matmul(A, B), exact(A, B))
    assert not file.parent.exists()


def test_writers_in_several_processes_lose_nothing(file):
    code = """
        from jax_gemm.routing.tuning_file import Tuning, store
        for number in range(25):
            store("card", {{f"{} {{number}}": Tuning("xla", False, None)}})
    """
    for process in [start_python(code.format(writer)) for writer in range(4)]:
        finish(process)
    assert len(entries(file)) == 100


def test_a_writer_keeps_what_it_does_not_know_and_the_mode(file):
    stored = json.loads(STORED.read_text()) | {"note": "mine"}
    next(iter(stored["cards"]["sm_90"].values()))["note"] = "mine too"
    file.parent.mkdir()
    file.write_text(json.dumps(stored))
    file.chmod(0o660)
    tuning_file.store("new", {"key": Tuning("xla", False, None)})
    written = json.loads(file.read_text())
    assert written["cards"].pop("new") and written == stored
    assert file.stat().st_mode & 0o777 == 0o660


def test_a_file_in_the_home_of_nobody_is_missing(monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", "~no such user/tuning.json")
    assert chosen(jax_gemm.matmul, A, B) == ["xla"]


def _with_entry(entry):
    return json.dumps({"format": "jax_gemm tuning", "version": 1, "cards": {"CPU": {"x": entry}}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        (STORED.read_text()[:200], "line"),
        ("[" * 10**6, "recursion|overflow"),
        ("[]", "not a tuning file"),
        ('{"cards": {}}', "not a tuning file"),
        ('{"format": "jax_gemm tuning", "version": 99}', "version 99"),
        (_with_entry({"implementation": "host"}), "an entry is damaged"),
        (_with_entry(3), "an entry is damaged"),
        (_with_entry(Tuning("xla", False, None, 10**400)._asdict()), "an entry is damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_a_damaged_or_foreign_file_gives_one_warning_and_is_kept(file, text, cause):
    file.parent.mkdir()
    file.write_text(text)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert chosen(jax_gemm.matmul, A, B) == chosen(jax_gemm.matmul, B.T, A.T) == ["xla"]
    (message,) = (str(x.message) for x in caught)
    assert str(file) in message and re.search(cause, message)
    with pytest.raises(ValueError, match=f"tune: cannot add to the tuning file.*({cause})"):
        jax_gemm.tune(jax_gemm.matmul)(A, B)
    assert file.read_text() == text


def gelu_layer(x, w):
    return jax.nn.gelu(x @ w)


@pytest.mark.parametrize(
    ("function", "operands", "implementation", "details"),
    [
        (jnp.matmul, [spec("bfloat16", 4096, 4096)] * 2, "hopper", "128x192 tiles in ping-pong"),
        (jnp.matmul, [spec("float32", 4096, 4096)] * 2, "xla", ""),
        (jnp.matmul, [spec("float32", 2048, 2048)] * 2, "split", "128x64 tiles"),
        (jnp.matmul, [spec("float64", 512, 512)] * 2, "simt", "64x64 tiles"),
        (gelu_layer, [spec("bfloat16", 512, 512)] * 2, "hopper", "fused with"),
    ],
)
def test_a_file_of_version_1(target, monkeypatch, function, operands, implementation, details):
    """Never rewrite that file: users hold others like it."""
    function = jax_gemm.accelerate(function)
    (usual,) = jax_gemm.explain(function)(*operands).products
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", str(STORED))
    (product,) = jax_gemm.explain(function)(*operands).products
    assert usual.implementation != product.implementation == implementation
    assert details in product.details and "`tune`" in product.reason


def test_an_entry_whose_candidate_is_gone_gives_the_usual_route(target, monkeypatch):
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", str(STORED))
    assert chosen(jax_gemm.matmul, *[spec("int16", 4096, 4096)] * 2) == [
        "residue"
    ]  # no such family
    assert chosen(jax_gemm.matmul, *[spec("float16", 4096, 4096)] * 2) == ["hopper"]  # no such tile
    target("sm_80")
    assert chosen(jax_gemm.matmul, *[spec("float64", 512, 512)] * 2) == ["xla"]


def test_bad_arguments(target, monkeypatch):
    with pytest.raises(ValueError, match="unset JAX_GEMM_TARGET"):
        jax_gemm.tune(jax_gemm.matmul)(A, B)
    monkeypatch.delenv("JAX_GEMM_TARGET")
    with pytest.raises(TypeError, match=r"ShapeDtypeStruct.*needs real arrays"):
        jax_gemm.tune(jax_gemm.matmul)(spec("float32", 6, 5), B)
    with pytest.raises(TypeError, match="needs real arrays"):
        jax_gemm.tune(lambda a: jax_gemm.matmul(a[...], B))(jax.new_ref(A))
    with pytest.raises(TypeError, match=r"Write tune\(fn\)"):
        jax_gemm.tune(A)


@pytest.mark.gpu
@pytest.mark.heavy
def test_on_a_gpu(file):
    a, b = (integers((2**14, 3, 3), "complex64", seed) for seed in (0, 1))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tune:")
        (product,) = jax_gemm.tune(jax_gemm.matmul)(a, b).products
    assert [product.implementation] == [x["implementation"] for x in entries(file)]
    before = native.launch_count()
    assert_same(np.asarray(jax_gemm.matmul(a, b)), exact(a, b))
    assert (native.launch_count() > before) == (product.implementation != "xla")
