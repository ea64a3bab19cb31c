"""The benchmark reports what it measured, and fails on a wrong result."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pytest

import jax_gemm
from jax_gemm.__main__ import main
from jax_gemm.bench import checks, harness, libraries, measure_program, operations, workloads
from jax_gemm.bench.programs import FUSED
from jax_gemm.runtime import timing


@pytest.fixture
def one_row(monkeypatch):
    row = workloads.Workload("tiny", "complex64", 3, 4, 5, batch=64, b_transposed=True)
    monkeypatch.setitem(workloads.FAMILIES, "tiny", [row])
    monkeypatch.setattr(timing, "on_gpu", lambda: False)


def test_bench_prints_json_and_keeps_progress_apart(capsys, one_row):
    assert main(["bench", "tiny", "--json", "--rounds", "1"]) == 0
    printed = capsys.readouterr()
    (row,) = json.loads(printed.out)["rows"]
    assert row["correct"]
    assert row["speedup"] == pytest.approx(row["xla_us"] / row["ours_us"])
    assert "timed 1/1" in printed.err


def test_bench_fails_on_a_wrong_result(capsys, one_row, monkeypatch):
    def last_element_wrong(a, b, **options):
        return jax_gemm.matmul(a, b, **options).at[-1, -1, -1].add(0.001)

    monkeypatch.setattr(operations, "matmul", last_element_wrong)
    assert main(["bench", "tiny", "--rounds", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float16", "float32", "int8"])
@pytest.mark.parametrize("wrong", [65, 63, 0])
def test_the_benchmark_check_sees_a_dropped_term(dtype, wrong):
    ones = np.ones((1, 2, 64), dtype)
    result = np.full((1, 2, 2), 64, dtype)
    assert checks.is_correct(ones, ones.mT, result)
    result[0, 1, 1] = wrong
    assert not checks.is_correct(ones, ones.mT, result)


@pytest.mark.parametrize(
    "family",
    ["integer", "accurate", "guarded", "gram", "gemm", "indexed", "invariant", "to-complex"],
)
def test_bench_checks_every_kind_of_row(capsys, monkeypatch, family):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", family, "--rounds", "1"]) == 0
    for name in ("matmul", "gram", "gemm", "gather_matmul", "to_complex"):
        right = getattr(operations, name)
        monkeypatch.setattr(operations, name, lambda *x, f=right, **y: f(*x, **y)[..., ::-1])
    capsys.readouterr()
    assert main(["bench", family, "--rounds", "1", "--json"]) == 1
    assert not any(row["correct"] for row in json.loads(capsys.readouterr().out)["rows"])


def test_the_reduced_programs_are_checked_and_reduced(capsys, monkeypatch, target):
    for row in workloads.FAMILIES["reduced"][:-2]:  # the gradients of the others need the product
        ours = jax_gemm.accelerate(row.function, implementation=row.implementation)
        with jax.enable_x64(False):
            (product,) = jax_gemm.explain(ours)(*measure_program._operand_types(row)).products
        assert "row " in product.details
    monkeypatch.delenv("JAX_GEMM_TARGET")
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "reduced", "--rounds", "1", "--json"]) == 0
    assert "linear_cross_entropy" in json.loads(capsys.readouterr().out)["rows"][-1]["workload"]


def test_the_layers_are_checked_and_gather_in_their_kernels(capsys, monkeypatch, target):
    for row in workloads.FAMILIES["layers"]:
        ours = jax_gemm.accelerate(row.by_our_api)
        first, *_ = jax_gemm.explain(ours)(*measure_program._operand_types(row)).products
        assert "gathers the rows" in first.details
    monkeypatch.delenv("JAX_GEMM_TARGET")
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "layers", "--rounds", "1", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["rows"]) == len(workloads.FAMILIES["layers"])


@pytest.mark.parametrize("row", workloads.FAMILIES["mma"], ids=lambda row: row.name)
def test_a_row_for_another_card_traces_and_takes_its_kernel(target, row):
    assert harness.chosen(row, row.asked_for) == row.implementation


def test_the_benchmark_check_refuses_nan():
    ones = np.ones((1, 1, 1))
    assert not checks.is_correct(ones, ones, np.nan * ones)


def test_bench_draws_speed_against_error(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "--plot", str(tmp_path / "plot.svg"), "--rounds", "1", "--json"]) == 0
    points = json.loads(capsys.readouterr().out)["points"]
    assert len(points) == 8
    for point in points:
        assert point["method"] in (tmp_path / "plot.svg").read_text()
        assert 0 < point["gaussian_error"] < {"float32": 1e-4, "float64": 1e-15}[point["dtype"]]


@pytest.mark.parametrize("arguments", [["plot.txt"], ["no/such/plot.svg"], ["plot.svg", "tiny"]])
def test_bench_refuses_a_plot_that_it_cannot_draw(capsys, arguments):
    with pytest.raises(SystemExit):
        main(["bench", "--plot", *arguments])
    assert "error: --plot" in capsys.readouterr().err


def test_bench_names_the_families_when_given_another(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "huge"])
    assert "unknown family 'huge': choose from tiny" in capsys.readouterr().err


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_a_program_whose_results_say_nothing_is_not_right(value):
    program = dataclasses.replace(FUSED[0].shrunk(), function=lambda x, w, b: x @ w * value)
    result = measure_program.measure_program(measure_program.prepare_program(program), rounds=1)
    assert not result.correct


def test_the_sweep_of_programs_checks_each(capsys, monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    command = ["bench", "program-sweep", "--count", "4", "--rounds", "1", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out)["rerouted"] == 4
    monkeypatch.setattr(measure_program, "_largest_difference", lambda *_: 1)
    assert main(command) == 1


def test_bench_checks_programs(capsys, monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    assert main(["bench", "fused", "programs", "context", "--rounds", "1"]) == 0

    def of_halved_operands(function, **_):
        return lambda *operands: function(*(x / 2 for x in operands))

    monkeypatch.setattr(measure_program, "accelerate", of_halved_operands)
    capsys.readouterr()
    assert main(["bench", "fused", "--rounds", "1", "--json"]) == 1
    assert not any(row["correct"] for row in json.loads(capsys.readouterr().out)["rows"])


@pytest.fixture
def library_rows(capsys, monkeypatch):
    """Runs the family with only these programs, and returns its status, rows and progress."""

    def run(*programs):
        monkeypatch.setitem(workloads.FAMILIES, "libraries", programs)
        status = main(["bench", "libraries", "--rounds", "1", "--json"])
        printed = capsys.readouterr()
        return status, json.loads(printed.out)["rows"], printed.err

    monkeypatch.setattr(timing, "on_gpu", lambda: False)
    return run


MUON = next(program for program in libraries.LIBRARIES if program.module == "optax_muon")


def test_bench_times_a_library_and_skips_a_missing_one(library_rows):
    missing = dataclasses.replace(MUON, name="another", module="absent")
    status, (row,), progress = library_rows(missing, MUON)
    assert (status, row["workload"], row["implementation"]) == (0, MUON.name, "host")
    assert len(row["cold_seconds"]) == 2
    assert "Skipped another: No module named" in progress


def test_bench_fails_where_a_library_gives_other_values(library_rows, monkeypatch):
    values = itertools.count(1.0)
    monkeypatch.setattr(
        libraries.LibraryProgram, "prepare", lambda _: lambda: np.array(next(values))
    )
    status, (row,), _ = library_rows(MUON)
    assert (status, row["correct"], row["implementation"]) == (1, False, "xla")
