"""The benchmark's quantised rows: their operands, their checks and their rivals."""

import dataclasses
import functools
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_gemm.__main__ import main
from jax_gemm.bench import harness, measure_program, quantised_operands, workloads
from jax_gemm.bench.quantised import QUANTISED
from jax_gemm.runtime import timing


def row_named(start):
    return next(row for row in QUANTISED if row.name.startswith(start))


INT4, FP8, DECODING = map(row_named, ("int4 by 128, 16x", "fp8 blocks", "int4 Llama"))
ONE_OF_EACH_KIND = list({row.operands: row for row in reversed(QUANTISED)}.values())


@pytest.fixture
def bench(capsys, monkeypatch):
    """Runs the family with only these rows, and returns its status and what it printed."""

    def run(rows, *options):
        monkeypatch.setitem(workloads.FAMILIES, "quantised", rows)
        return main(["bench", "quantised", "--rounds", "1", *options]), capsys.readouterr().out

    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    return run


def int4_product(x, pairs, group, factors):
    assert (x.dtype, pairs.dtype, factors.dtype) == (jnp.bfloat16, np.uint8, jnp.bfloat16)
    assert factors.shape == (x.shape[1] // group, len(pairs), 2)
    unsigned = np.stack([pairs >> 4, pairs & 15], -1).reshape(len(pairs), -1).T
    scales, offsets = np.moveaxis(factors.astype("float32").repeat(group, 0), -1, 0)
    return jnp.asarray(x.astype("float32") @ ((unsigned - 8.0) * scales + offsets), x.dtype)


def fp8_product(a, b, a_scales, b_scales, out_dtype):
    assert a.flags.c_contiguous and all(x.flags.f_contiguous for x in (b, a_scales, b_scales))
    assert a_scales.dtype == b_scales.dtype == np.float32
    a = a.astype("float32") * a_scales.repeat(128, 1)
    b = b.astype("float32") * b_scales.repeat(128, 0).repeat(128, 1)
    return jnp.asarray(a @ b, out_dtype)


@pytest.fixture
def torch(monkeypatch):
    """PyTorch's conventions in NumPy, since its own kernels need a GPU."""
    stand_in = types.SimpleNamespace(
        cuda=types.SimpleNamespace(is_available=lambda: True, synchronize=lambda: None),
        from_dlpack=np.asarray,
        bfloat16=jnp.bfloat16,
        float8_e4m3fn=jnp.float8_e4m3fn,
        _convert_weight_to_int4pack=lambda pairs, tiles: pairs,
        _weight_int4pack_mm=int4_product,
        _scaled_mm=fp8_product,
    )
    monkeypatch.setitem(sys.modules, "torch", stand_in)
    return stand_in


def test_each_kind_of_row_is_right_and_is_timed_beside_its_rivals(bench, torch):
    status, printed = bench(ONE_OF_EACH_KIND, "--json")
    assert status == 0
    for program, row in zip(ONE_OF_EACH_KIND, json.loads(printed)["rows"], strict=True):
        assert (row["missing_rivals"], [*row["rivals_us"]]) == ({}, [*dict(program.rivals)])
        if program is not DECODING:
            assert 0 < row["error_ratio"] <= 1.1
            operations = 2 * np.prod(program.small_sizes[:3])
            assert row["tera_operations"] == pytest.approx(operations / row["ours_us"] / 1e6)


def test_misplaced_codes_are_seen_in_decoding(bench, monkeypatch):
    def misplaced(x):
        return jnp.roll(x, 1, -1) if x.dtype.itemsize == 1 else x

    def of_misplaced_codes(function, **_):
        return lambda *operands: function(*jax.tree.map(misplaced, operands))

    monkeypatch.setattr(measure_program, "accelerate", of_misplaced_codes)
    status, printed = bench([dataclasses.replace(DECODING, rivals=())])
    assert status == 1
    assert "WRONG" in printed


def test_an_error_within_the_tolerance_but_above_xlas_is_wrong(bench, monkeypatch):
    def with_seven_bits(function, **_):
        return lambda *operands: jax.lax.reduce_precision(function(*operands), 8, 6)

    monkeypatch.setattr(measure_program, "accelerate", with_seven_bits)
    status, printed = bench([dataclasses.replace(INT4, tolerance=1, rivals=())], "--json")
    (row,) = json.loads(printed)["rows"]
    assert (status, row["correct"]) == (1, False)
    assert 1.1 < row["error_ratio"] < 3


def test_sampled_rows_are_exact_and_keep_their_groups():
    rng = np.random.default_rng(0)
    a, b = (rng.normal(size=x).astype(jnp.float8_e4m3fn) for x in ((9, 256), (3, 128, 256)))
    a_scales, b_scales = (rng.random(x, "float32") for x in ((9, 2), (3, 1, 2)))
    sizes, rows = np.array([4, 0, 5], "int32"), np.array([0, 3, 4, 8])
    with jax.enable_x64(True):
        exact_rows = functools.partial(row_named("ragged fp8").exact_rows, rows)
        found = np.asarray(jax.jit(exact_rows)((a, a_scales), (b, b_scales), sizes))
    a, b = (x.astype("float64") * y.repeat(128, -1) for x, y in ((a, a_scales), (b, b_scales)))
    expected = np.einsum("mk,mnk->mn", a, b.repeat(sizes, 0))[rows]
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("name", ["mma", "hopper"])
def test_a_row_at_full_size_takes_the_implementation_that_is_named(target, name):
    row = dataclasses.replace(INT4, implementation=name)
    assert measure_program.implementations_in(row) == name


def test_a_rival_that_raises_or_is_wrong_is_missing(bench, torch):
    def refuse(*_, **__):
        raise RuntimeError("Invalid scaling.\nTry another.")

    torch._scaled_mm = refuse
    torch._convert_weight_to_int4pack = lambda pairs, tiles: pairs[::-1]
    status, printed = bench([INT4, FP8], "--json")
    wrong, raised = json.loads(printed)["rows"]
    assert (status, wrong["rivals_us"], raised["rivals_us"]) == (0, {}, {})
    assert "its results differ" in wrong["missing_rivals"]["torch"]
    assert raised["missing_rivals"] == {"torch": "RuntimeError: Invalid scaling. Try another."}


def test_the_table_says_that_pytorch_is_not_installed(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, printed = bench([INT4])
    assert status == 0
    assert "torch is missing: ModuleNotFoundError" in printed
    assert "times XLA's RMS error" in printed


@pytest.mark.parametrize(
    ("dtype", "count"), [(jnp.int4, 16), (jnp.uint4, 16), (jnp.float4_e2m1fn, 16), (jnp.int8, 256)]
)
def test_codes_are_uniform_and_scales_positive(dtype, count):
    def random(*shape, scale=1):
        return harness.drawn(harness.pool(quantised_operands.POOL), shape, 0, 0) * scale

    codes, scales = quantised_operands.in_groups(random, dtype, 128, 1024, 512)
    _, counts = np.unique(np.asarray(codes).view("uint8"), return_counts=True)
    assert counts == pytest.approx([codes.size / count] * count, rel=0.1)
    assert (scales > 0).all()
