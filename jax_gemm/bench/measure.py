"""Checks and times one workload."""

import dataclasses

import jax

from jax_gemm.bench import rivals
from jax_gemm.bench.console import figure
from jax_gemm.bench.harness import Function, Harness, chosen
from jax_gemm.bench.workloads import Workload
from jax_gemm.families.residue.moduli import COMPLEX, REAL
from jax_gemm.model.elements import BYTE_TYPES, ELEMENTS, HALF_FLOATS, is_exact
from jax_gemm.runtime import timing


@dataclasses.dataclass(frozen=True)
class Result:
    workload: str
    implementation: str
    default: str  # what implementation=None takes
    correct: bool
    ours_us: float
    ours_wall_us: float
    xla_us: float | None
    xla_wall_us: float | None
    speedup: float | None
    tera_operations: float | None = None  # each second
    share_of_limit: float | None = None
    limit: str | None = None
    rivals_us: dict[str, float] = dataclasses.field(default_factory=dict)
    temporary_bytes: tuple[int, int] | None = None  # of a program: ours and XLA's
    cold_seconds: tuple[float, float] | None = None  # of a library's first call: ours and XLA's
    error_ratio: float | None = None  # of a program: our RMS error over XLA's
    missing_rivals: dict[str, str] = dataclasses.field(default_factory=dict)  # each with its reason

    def time_cells(self) -> list[str]:
        """Our time, XLA's and the ratio, for a table."""
        ratio = figure(self.speedup, "{:.2f}x")
        return [f"{self.ours_us:.1f}", figure(self.xla_us, "{:.1f}"), ratio]

    def wall_cell(self) -> str:
        return f"{self.ours_wall_us:.0f} / {figure(self.xla_wall_us, '{:.0f}')}"


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A workload's compiled functions, ours first."""

    workload: Workload
    harness: Harness
    ran: str
    default: str
    functions: list[Function]
    own_rivals: dict[str, Function]  # other families of ours


def prepare(workload: Workload) -> Prepared:
    harness = Harness(workload)
    functions = [harness.ours(workload.asked_for)]
    if workload.beside_xla:
        functions.append(harness.plain())
    ran, default = chosen(workload, workload.asked_for), chosen(workload, None)
    own_rivals = {name: harness.ours(name) for name in rivals.among_ours(workload)}
    return Prepared(workload, harness, ran, default, functions, own_rivals)


def _byte_rate() -> float:
    return 2 * timing.tensor_core_rate()


def _byte_operations(workload: Workload) -> float:
    """Of `residue`. Two complex operands need two products for each modulus, not four."""
    if is_exact(workload.dtype):
        size = ELEMENTS[workload.dtype].bytes
        return workload.operations * size * (size + 1) / 2
    is_mixed = workload.dtype == "complex128" and not workload.real_a
    return workload.operations * (len(COMPLEX.each) / 2 if is_mixed else len(REAL.each))


def _floor(workload: Workload, ran: str) -> tuple[float, str] | None:
    """The least time that the hardware allows, and what sets it, if we measure that limit."""
    copy = (workload.bytes / timing.copy_bandwidth(), "copy")
    if ran in ("tiny", "skinny", "to_complex", "host"):
        return copy
    if ran == "split":
        products = 3 if workload.precision else 1  # of 16-bit parts
        return (
            None
            if workload.data
            else (products * workload.operations / timing.tensor_core_rate(), "tensor")
        )
    if ran == "residue":
        return None if workload.data else (_byte_operations(workload) / _byte_rate(), "tensor")
    if ran in ("simt", "half") or workload.dtype not in (*HALF_FLOATS, *BYTE_TYPES):
        return None
    rate = _byte_rate() if workload.dtype in BYTE_TYPES else timing.tensor_core_rate()
    return max(copy, (workload.operations / rate, "tensor"))


def measure(prepared: Prepared, rounds: int) -> Result:
    workload, harness, ran = prepared.workload, prepared.harness, prepared.ran
    correct = harness.is_right(prepared.functions[0], ran)
    with jax.enable_x64(True):
        foreign = rivals.calls(workload, ran, harness.operands)
        calls = harness.calls([*prepared.functions, *prepared.own_rivals.values()])
        ours, *others = timing.time_alternately([*calls, *foreign.values()], rounds)
    rival_names = [*prepared.own_rivals, *foreign]
    xla = others[0] if others else None
    floor = _floor(workload, ran)
    return Result(
        workload=workload.name,
        implementation=ran,
        default=prepared.default,
        correct=correct,
        ours_us=ours.kernel * 1e6,
        ours_wall_us=ours.wall * 1e6,
        xla_us=xla.kernel * 1e6 if xla else None,
        xla_wall_us=xla.wall * 1e6 if xla else None,
        speedup=xla.kernel / ours.kernel if xla else None,
        tera_operations=workload.operations / ours.kernel / 1e12,
        share_of_limit=floor[0] / ours.kernel if floor else None,
        limit=floor[1] if floor else None,
        rivals_us={name: x.kernel * 1e6 for name, x in zip(rival_names, others[1:], strict=True)},
    )
