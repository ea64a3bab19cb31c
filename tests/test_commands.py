"""The command line, the example, and the code in the README and the docstrings."""

import doctest
import importlib
import json
import re

import numpy as np
import pytest
from support import ROOT, run_python

import jax_gemm
from jax_gemm.__main__ import main
from jax_gemm.bench import measure, timing, workloads


@pytest.fixture
def one_row(monkeypatch):
    row = workloads.Workload("tiny", "complex64", 3, 4, 5, batch=64, b_transposed=True)
    monkeypatch.setitem(workloads.FAMILIES, "tiny", [row])
    monkeypatch.setattr(timing, "on_gpu", lambda: False)


def test_info(capsys, target):
    target("sm_86")
    assert main(["info"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert lines["tiny"] == "ready for sm_86"
    assert lines["hopper"].startswith("unavailable: it needs a Hopper GPU")
    assert lines["NVRTC"].startswith("13.")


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

    monkeypatch.setattr(measure, "matmul", last_element_wrong)
    assert main(["bench", "tiny", "--rounds", "1"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("wrong", [np.nan, 63, 0])
def test_the_benchmark_check_sees_a_dropped_term(dtype, wrong):
    ones = np.ones((1, 2, 64), dtype)
    result = np.full((1, 2, 2), 64, dtype)
    assert measure.is_correct(ones, ones.mT, result)
    result[0, 1, 1] = wrong
    assert not measure.is_correct(ones, ones.mT, result)


def test_bench_names_the_families_when_given_another(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "huge"])
    assert "unknown family 'huge': choose from tiny" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("platform", "expected"),
    [("cpu", "host"), pytest.param("cuda", "tiny", marks=[pytest.mark.gpu, pytest.mark.heavy])],
)
def test_the_demo(platform, expected):
    code = "import runpy; runpy.run_path('examples/su3_plaquettes.py', run_name='__main__')"
    output = run_python(code, JAX_PLATFORMS=platform)
    assert f"ran on: {expected}\n" in output
    assert "matches jnp.matmul" in output


def test_the_readme_example():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "complex64[1048576,3,3]" in run_python(example, JAX_PLATFORMS="cpu")


@pytest.mark.parametrize("name", jax_gemm.__all__)
def test_docstring_examples(name):
    outcome = doctest.testmod(importlib.import_module(getattr(jax_gemm, name).__module__))
    assert outcome.attempted > 0
    assert outcome.failed == 0
