"""The timings of a sweep, kept in a file so that it can be resumed."""

import dataclasses
import json
from pathlib import Path


class RecordError(ValueError):
    """The file cannot serve this sweep."""


@dataclasses.dataclass(frozen=True)
class Timings:
    device: str
    microseconds: dict[str, float]  # of "xla", and of each kernel that takes the problem
    wrong: list[str]


class Record:
    """Timings by the name of their problem, all from one architecture."""

    def __init__(self, path: Path | None, capability: int) -> None:
        self._path, self._capability = path, capability
        self.timings: dict[str, Timings] = {}
        if path is None:
            return
        if path.exists():
            self._read(path)
        else:
            self._write(path)  # so that a bad path shows before anything is timed

    def add(self, name: str, timings: Timings) -> None:
        self.timings[name] = timings
        if self._path is not None:
            self._write(self._path)

    def _read(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_text())
            capability = stored["capability"]
            self.timings = {name: Timings(**each) for name, each in stored["timings"].items()}
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise RecordError(f"{path} is not the record of a sweep ({error})") from error
        if capability != self._capability:
            planned = f"set JAX_GEMM_TARGET=sm_{capability}, or " if capability else ""
            raise RecordError(f"{path} is from another architecture: {planned}name a new file")

    def _write(self, path: Path) -> None:
        timings = {name: dataclasses.asdict(each) for name, each in self.timings.items()}
        text = json.dumps({"capability": self._capability, "timings": timings}, indent=1)
        draft = path.with_name(f".{path.name}.new")  # a run that is killed leaves a whole file
        try:
            draft.write_text(text)
            draft.replace(path)
        except OSError as error:
            raise RecordError(f"{path} cannot be written ({error.strerror})") from error
