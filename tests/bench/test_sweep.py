"""The sweep of random problems: what it draws, how it judges, and that it resumes."""

import json

import pytest

import jax_gemm
from jax_gemm.__main__ import main
from jax_gemm.bench import operations, sweep, sweep_problems
from jax_gemm.bench.sweep_record import Record, Timings
from jax_gemm.bench.workloads import Workload
from jax_gemm.model.elements import ELEMENTS
from jax_gemm.runtime import timing

pytestmark = pytest.mark.usefixtures("without_gpu")


@pytest.fixture
def without_gpu(monkeypatch):
    monkeypatch.setattr(timing, "on_gpu", lambda: False)


def swept(capsys, *arguments, status=0):
    assert main(["bench", "sweep", "--rounds", "1", "--json", *map(str, arguments)]) == status
    printed = capsys.readouterr()
    return json.loads(printed.out), printed.err


def test_the_problems_cover_the_space_and_keep_to_its_limits():
    problems = [sweep_problems.problem(0, number) for number in range(231)]
    assert problems[7] == sweep_problems.problem(0, 7) != sweep_problems.problem(1, 7)
    assert {x.dtype for x in problems} == set(ELEMENTS)
    assert len({(x.a_transposed, x.b_transposed, x.shared_a, x.precision) for x in problems}) >= 14
    sides = [side for x in problems for side in (x.m, x.n, x.k)]
    assert min(sides) == 1 and 2**13 < max(sides) <= 2**14
    assert 0.3 < sum(side % 16 == 0 for side in sides) / sum(side >= 16 for side in sides) < 0.7
    assert 2**20 < max(x.batch for x in problems) <= 2**22
    assert all(x.bytes < 1e9 and x.operations < 4e11 for x in problems)


def test_a_sweep_times_only_what_its_record_lacks(capsys, tmp_path):
    first, progress = swept(capsys, "--count", 2, "--resume", tmp_path / "sweep.json")
    assert "timed 2/2" in progress
    second, progress = swept(capsys, "--count", 3, "--resume", tmp_path / "sweep.json")
    assert "timed 1/1" in progress
    assert second["problems"] == 3 and second["rows"][:2] == first["rows"]


def test_a_wrong_kernel_fails_the_sweep_though_the_default_avoids_it(capsys, monkeypatch):
    shared = Workload(None, "float32", 3, 4, 5, batch=6, shared_a=True)
    monkeypatch.setattr(sweep, "problem", lambda *_: shared)
    swept(capsys, "--count", 1)
    monkeypatch.setattr(operations, "matmul", lambda *x, **y: jax_gemm.matmul(*x, **y)[::-1])
    report, progress = swept(capsys, "--count", 1, status=1)
    assert [(row["default"], row["wrong"]) for row in report["rows"]] == [("xla", ["host"])]
    assert "Wrong results: host on f32 6 of 3x4x5 shared A" in progress


def test_a_record_from_a_gpu_is_judged_by_the_present_rules(capsys, monkeypatch, target, tmp_path):
    dense = [Workload(None, "bfloat16", side, side, side) for side in (4096, 2048, 64, 512)]
    small = [Workload(None, "complex64", side, side, side, 2**20) for side in (2, 3)]
    times = {
        dense[0]: {"xla": 130, "hopper": 100},  # given away
        dense[1]: {"xla": 115, "hopper": 100},
        dense[2]: {"xla": 9, "hopper": 3},  # too short to judge
        small[0]: {"xla": 800, "tiny": 100},
        small[1]: {"xla": 50, "tiny": 100},  # a loss
    }
    record = Record(tmp_path / "sweep.json", 90)
    for workload, microseconds in times.items():
        record.add(workload.name, Timings("a card", microseconds, []))
    monkeypatch.setattr(sweep, "problem", lambda _, number: [*dense, *small][number])
    arguments = ("--count", "6", "--resume", str(tmp_path / "sweep.json"))
    report, progress = swept(capsys, *arguments)
    assert "1 problems that were never timed" in progress
    assert report["geometric_mean"] == pytest.approx(4 ** (1 / 5))
    assert (report["worst_ratio"], report["losses"], report["wins_given_away"]) == (0.5, 1, 1)

    main(["bench", "sweep", *arguments])
    table = capsys.readouterr().out
    assert [x for x in times if x.name in table] == [dense[0], small[1]]
    monkeypatch.delenv("JAX_GEMM_TARGET")
    with pytest.raises(SystemExit):
        main(["bench", "sweep", *arguments])
    assert "set JAX_GEMM_TARGET=sm_90" in capsys.readouterr().err


def test_every_kernel_that_takes_a_problem_is_a_candidate(target):
    assert sweep.kernels_for(Workload(None, "int32", 8, 8, 8, 99)) == [
        "skinny",
        "tiny",
        "residue",
        "simt",
        "naive",
    ]
    large = Workload(None, "float16", 4096, 4096, 4096)
    assert sweep.kernels_for(large) == ["hopper", "cublas", "simt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sweep", "tiny"], "takes no other family"),
        (["tiny", "--seed", "0"], "belong to the family sweep"),
        (["sweep", "--count", "0"], "--count at least 1"),
        (["sweep", "--seed", "-1"], "--seed must be at least 0"),
        (["sweep", "--resume", "no/such/sweep.json"], "cannot be written"),
        (["sweep", "--resume", "notes.txt"], "is not the record of a sweep"),
        (["sweep", "--resume", "."], "is not the record of a sweep"),
    ],
)
def test_bad_arguments(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("[1]")
    with pytest.raises(SystemExit):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
    assert (tmp_path / "notes.txt").read_text() == "[1]"
