"""The file that holds the winners of `tune`. docs/formats.md describes it."""

import functools
import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jax_gemm.once import warn_once

_FORMAT, _VERSION = "jax_gemm tuning", 1
_UNREADABLE = (ValueError, OSError, RecursionError)
_ADVICE = "Remove it, or set JAX_GEMM_TUNING_FILE to another."


class Tuning(NamedTuple):
    implementation: str
    fused: bool  # it takes the epilogue, if there is one
    configuration: Any  # None for the family's own choice
    speedup: float = 1  # of the whole tuned function, compared with the route that it had before
    sorted: bool = False  # it runs an indexed product as a ragged one
    narrow: str = ""  # the operands that it reads as codes: "a", "b" or "ab"
    gathers: bool = False  # it reads a ragged operand's rows through their index

    @property
    def way(self) -> tuple[str, bool, bool, str, bool]:
        """The candidate that it names, in whatever configuration."""
        return self.implementation, self.fused, self.sorted, self.narrow, self.gathers


def path() -> Path:
    folder = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
    chosen = os.environ.get("JAX_GEMM_TUNING_FILE") or f"{folder}/jax_gemm/tuning.json"
    return Path(os.path.expanduser(chosen))  # Path.expanduser raises if there is no home folder


def as_stored(configuration: Any) -> Any:
    """A configuration as JSON, without measured floats and defaults, which releases may change."""
    if not hasattr(configuration, "_fields"):
        return json.loads(json.dumps(configuration))
    defaults = configuration._field_defaults
    fields = (x for x in configuration._asdict().items() if not isinstance(x[1], float))
    return {name: as_stored(x) for name, x in fields if name not in defaults or x != defaults[name]}


def _cards(stored: Any) -> dict[str, dict[str, Tuning]]:
    """Raises ValueError unless `stored` is from a tuning file that this release can read."""
    if not isinstance(stored, dict) or stored.get("format") != _FORMAT:
        raise ValueError("it is not a tuning file")
    if (version := stored.get("version")) != _VERSION:
        raise ValueError(f"it has version {version!r}, and this release reads {_VERSION}")

    def entry(x: Any) -> Tuning:
        name, fused, configuration, speedup = (x[field] for field in Tuning._fields[:4])
        optional = bool(x.get("sorted")), str(x.get("narrow", "")), bool(x.get("gathers"))
        return Tuning(str(name), bool(fused), configuration, float(speedup), *optional)

    try:
        cards = stored["cards"].items()
        return {card: {key: entry(x) for key, x in each.items()} for card, each in cards}
    except (KeyError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"an entry is damaged: {error!r}") from error


@functools.lru_cache(maxsize=1)
def _loaded(file: Path, *version_on_disk: int) -> dict[str, dict[str, Tuning]]:
    try:
        return _cards(json.loads(file.read_bytes()))
    except _UNREADABLE as error:
        warn_once(
            f"jax_gemm cannot use the tuning file {file} ({error}), so products take their usual "
            f"routes. {_ADVICE}"
        )
        return {}


def entries_of(card: str) -> Mapping[str, Tuning]:
    try:
        status = (file := path()).stat()
    except OSError:  # most users have no such file
        return {}
    return _loaded(file, status.st_ino, status.st_mtime_ns, status.st_size).get(card, {})


def store(card: str, entries: Mapping[str, Tuning]) -> None:
    """Adds entries under a lock, as others may be writing too. An unreadable file is left alone."""
    import filelock  # imported here because only `tune` needs it

    file = path().resolve()
    draft = file.with_name(f".{file.name}.new")  # so that a reader never sees half of it
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(file.with_name(f"{file.name}.lock")):
            stored: Any = {"format": _FORMAT, "version": _VERSION, "cards": {}}
            if exists := file.exists():
                _cards(stored := json.loads(file.read_bytes()))
            for key, x in entries.items():
                fields = x._replace(configuration=as_stored(x.configuration))._asdict()
                for optional in ("sorted", "narrow", "gathers"):
                    if not fields[optional]:
                        del fields[optional]
                stored["cards"].setdefault(card, {})[key] = fields
            draft.write_text(json.dumps(stored, indent=1))
            if exists:
                shutil.copymode(file, draft)
            draft.replace(file)
    except _UNREADABLE as error:
        message = f"tune: cannot add to the tuning file {file} ({error}). {_ADVICE}"
        raise ValueError(message) from error
