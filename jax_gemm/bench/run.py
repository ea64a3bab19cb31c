"""Runs benchmark families, and prints a table or JSON."""

import dataclasses
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jax_gemm.bench import console, speed_error
from jax_gemm.bench.console import figure, progress
from jax_gemm.bench.libraries import LibraryProgram
from jax_gemm.bench.measure import Prepared, Result, measure, prepare
from jax_gemm.bench.measure_library import measure_library
from jax_gemm.bench.measure_program import PreparedProgram, measure_program, prepare_program
from jax_gemm.bench.programs import Program
from jax_gemm.bench.workloads import FAMILIES, Row, Workload
from jax_gemm.model.device import Device
from jax_gemm.runtime import discovery, timing


def _has_its_library(row: Row) -> bool:
    if isinstance(row, LibraryProgram) and (obstacle := row.obstacle()):
        progress(f"Skipped {row.name}: {obstacle}. The extra `libraries` installs what it needs.")
        return False
    return True


def _runnable(families: Sequence[str]) -> list[tuple[str, Row]]:
    rows = [
        (family, row) for family in families for row in FAMILIES[family] if _has_its_library(row)
    ]
    if not timing.on_gpu():
        progress(console.NO_GPU)
        return list(dict.fromkeys((family, workload.shrunk()) for family, workload in rows))
    gpu = discovery.find_gpu()
    here = [(family, _for_card(row, gpu)) for family, row in rows]
    return [(family, row) for family, row in here if row is not None]


def _for_card(row: Row, gpu: Device) -> Row | None:
    """Off Hopper, a row takes the card's own main loop, and the card's own tiles."""
    if not isinstance(row, Workload):
        return row
    if (row.implementation, row.dtype) == ("mma", "float64") and not gpu.card.has_float64_units:
        progress(f"Skipped {row.name}: {gpu.name} has no fast float64 tensor cores.")
        return None
    if gpu.is_hopper:
        return row
    name = "mma" if row.implementation == "hopper" else row.implementation
    return dataclasses.replace(row, implementation=name, planned_for=None)


def _prepared(row: Row) -> Prepared | PreparedProgram | LibraryProgram:
    if isinstance(row, LibraryProgram):  # its compilation is timed, so it must wait its turn
        return row
    return prepare_program(row) if isinstance(row, Program) else prepare(row)


def _measured(row: Prepared | PreparedProgram | LibraryProgram, rounds: int) -> Result:
    if isinstance(row, LibraryProgram):
        return measure_library(row, rounds)
    return measure(row, rounds) if isinstance(row, Prepared) else measure_program(row, rounds)


def _cells(result: Result) -> list[str]:
    return [
        result.workload,
        result.implementation if result.correct else "WRONG",
        *result.time_cells(),
        f"{result.share_of_limit:.0%} of {result.limit}" if result.limit else "-",
        figure(result.tera_operations, "{:.1f}"),
        result.wall_cell(),
        result.default,
    ]


def _print_table(machine: dict[str, Any], results: Sequence[Result]) -> None:
    print("{device}, JAX {jax}, copy at {copy_tb_per_s:.2f} TB/s".format(**machine))
    figures = ("ours us", "XLA us", "ratio", "limit", "TOP/s", "wall us", "default")
    console.print_table(("M x N x K", "ran", *figures), map(_cells, results))
    for result in results:
        if result.rivals_us:
            times = ", ".join(f"{name} {us:.1f} us" for name, us in result.rivals_us.items())
            print(f"{result.workload}: {times}")
        for name, reason in result.missing_rivals.items():
            print(f"{result.workload}: {name} is missing: {reason}")
        if result.error_ratio is not None:
            print(f"{result.workload}: {result.error_ratio:.2f} times XLA's RMS error")
        if result.temporary_bytes:
            ours, xla = (size / 2**20 for size in result.temporary_bytes)
            print(f"{result.workload}: {ours:.0f} MiB of temporaries, XLA {xla:.0f} MiB")
        if result.cold_seconds:
            print(
                "{}: first call {:.1f} s, XLA {:.1f} s".format(
                    result.workload, *result.cold_seconds
                )
            )


def plot(path: Path, rounds: int, as_json: bool) -> int:
    """Draws speed against error for float32 and float64, and prints the points."""
    side = 4096 if timing.on_gpu() else 64
    points = [
        point
        for dtype, family in (("float32", "split"), ("float64", "residue"))
        for point in speed_error.measure(
            dtype, family if timing.on_gpu() else "native", side, rounds
        )
    ]
    device = jax.devices()[0].device_kind
    if as_json:
        print(json.dumps({"device": device, "points": [x._asdict() for x in points]}, indent=1))
    else:
        for point in points:
            print(
                "{:18}{:8.1f} TFLOP/s, error {:.1e} on Gaussian and {:.1e} on positive data".format(
                    *point
                )
            )
    speed_error.draw(points, f"{side}³ on {device}, JAX {jax.__version__}", path)
    return 0


def run(families: Sequence[str], rounds: int, as_json: bool) -> int:
    """Returns the exit status: 1 if any result was wrong."""
    rows = _runnable(families)
    prepared = []
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        workloads = [workload for _, workload in rows]
        for workload, each in zip(workloads, pool.map(_prepared, workloads), strict=True):
            prepared.append(each)
            progress(f"prepared {len(prepared)}/{len(rows)}: {workload.name}")

    results = []
    for each in prepared:
        results.append(_measured(each, rounds))
        progress(f"timed {len(results)}/{len(rows)}: {'  '.join(_cells(results[-1])[:6])}")

    machine = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "copy_tb_per_s": timing.copy_bandwidth() / 1e12,
    }
    if as_json:
        listed = [
            {"family": family, **dataclasses.asdict(result)}
            for (family, _), result in zip(rows, results, strict=True)
        ]
        print(json.dumps({**machine, "rows": listed}, indent=1))
    else:
        _print_table(machine, results)
    return console.exit_status([result.workload for result in results if not result.correct])
