"""The published tables are written from the benchmark's own output."""

import dataclasses
import json
import runpy
import shutil

import pytest
from support import ROOT

from jax_gemm.bench.measure import Result
from jax_gemm.bench.workloads import FAMILIES

SCRIPT = runpy.run_path(str(ROOT / "docs" / "write_tables.py"))
RESULT = Result("", "tiny", "xla", True, 20, 30, 50, 60, 2.5, 7, 0.8, "copy", {"torch": 25})
OF_PROGRAMS = {"temporary_bytes": (2**20, 2**22), "cold_seconds": (9, 8)}


def lines_in(root):
    return {line for name in SCRIPT["TABLES"] for line in (root / name).read_text().splitlines()}


@pytest.fixture
def write(tmp_path):
    """Gives every row the same result, and returns the lines that are new in the pages."""

    def write(families, device="NVIDIA", **changes):
        result = dataclasses.asdict(RESULT) | OF_PROGRAMS | changes
        rows = [result | {"family": x, "workload": y.name} for x in families for y in FAMILIES[x]]
        path = tmp_path / "results.json"
        path.write_text(json.dumps({"device": device, "jax": "0", "rows": rows}))
        SCRIPT["write"](tmp_path, [path])
        return lines_in(tmp_path) - lines_in(ROOT)

    (tmp_path / "docs").mkdir()
    for name in SCRIPT["TABLES"]:
        shutil.copy(ROOT / name, tmp_path / name)
    return write


def test_every_table_is_written(write, capsys):
    assert write(FAMILIES) >= {
        "| int8 4096^3 | 20 | 50 | 2.5x |",
        "| tiny | c64 2^22 of 2x2x2 | `tiny` | 20.0 | 50.0 | 2.50x | 80% of copy | 30 / 60 "
        "| `xla` |",
        "| 64 | 20.0 | 25.0 | - |",
        "| c128 plaquette action of a 32^4 lattice | 20.0 | 50.0 | 2.50x | 1 / 4 |",
        "| fp4 by 32, 16x28672x8192 | `tiny` | 20.0 | 50.0 | 2.50x | - | torch 25.0 |",
        "| expert_mlp, 1 token | 20.0 | 7 | 50.0 | 1 / 4 | 25.0 |",
        "| f32 highest | 20.0 / 50.0 | 0.40x | 20.0 / 50.0 | 0.40x |",
        "| c64 | 33 to 64 | 80% | 80.0% at 33x33x33 | 10 of 10 |",
    }
    assert capsys.readouterr().out == ""


def test_a_library_is_judged_by_wall_time_too(write):
    lines = write(["libraries"], implementation="hopper, split", ours_wall_us=4e3, xla_wall_us=5e3)
    cells = "`hopper`, `split` | 4.0 / 5.0 | 1.25x | 2.50x | 9.0 / 8.0"
    assert lines == {f"| {row.name} | {cells} |" for row in FAMILIES["libraries"]}


def test_a_table_that_lacks_rows_is_left(write, capsys):
    assert write(["ragged"]) == {f"| {groups} | 20.0 | 25.0 | - |" for groups in (8, 64, 128)}
    assert "'| family | workload' is left as it is" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"correct": False}, "was wrong"), ({"device": "cpu9"}, "figures are from cpu9")],
)
def test_wrong_results_and_those_of_another_card_are_refused(write, tmp_path, changes, message):
    with pytest.raises(SystemExit, match=message):
        write(FAMILIES, **changes)
    assert lines_in(tmp_path) == lines_in(ROOT)
