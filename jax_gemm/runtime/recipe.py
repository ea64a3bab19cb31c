"""Encodes what the handlers decode. Exports hold these bytes: see docs/architecture.md."""

import hashlib
import itertools
import struct
from collections.abc import Iterator, Sequence

from jax_gemm.plan import HostLoops, Launch, Pointer, TensorMap, Words

_LAUNCH_VERSION = 1
_HOST_VERSION = 1


def _pack(*words: int) -> bytes:
    return struct.pack(f"<{len(words)}q", *words)


def _argument_words(argument: Pointer | Words | TensorMap) -> Iterator[int]:
    if isinstance(argument, Pointer):
        yield from (0, argument.buffer)
    elif isinstance(argument, Words):
        yield from (1, len(argument.values), *argument.values)
    else:
        yield from (2, argument.buffer, argument.element_bytes, argument.swizzle_bytes)
        yield len(argument.sizes)
        for size, stride, box in zip(argument.sizes, argument.strides, argument.box, strict=True):
            yield from (size, stride * argument.element_bytes, box)


def encode_launch(launch: Launch, cubin: bytes, buffers: Sequence[tuple[int, int]]) -> bytes:
    """`buffers` are (XLA element type, bytes) pairs: the operands, then the results."""
    return _pack(
        _LAUNCH_VERSION,
        *struct.unpack("<2q", hashlib.sha256(cubin).digest()[:16]),
        len(cubin),
        launch.capability,
        launch.blocks,
        launch.threads,
        launch.cluster,
        launch.shared_bytes,
        len(buffers),
        *itertools.chain(*buffers),
        len(launch.arguments),
        *itertools.chain(*map(_argument_words, launch.arguments)),
    )


def encode_host_loops(loops: HostLoops) -> bytes:
    return _pack(
        _HOST_VERSION,
        len(loops.kept),
        *itertools.chain(*loops.kept),
        len(loops.summed),
        *itertools.chain(*loops.summed),
    )
