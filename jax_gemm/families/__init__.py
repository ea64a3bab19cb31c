"""The registry of kernel families. Everything that lists them reads it."""

from jax_gemm.families import (
    cublas,
    cutlass,
    half,
    hopper,
    host,
    mma,
    naive,
    residue,
    simt,
    skinny,
    split,
    tiny,
)

FAMILIES = {
    family.name: family
    for family in (
        skinny.FAMILY,
        tiny.FAMILY,
        split.FAMILY,
        residue.FAMILY,
        hopper.FAMILY,
        mma.FAMILY,
        cublas.FAMILY,
        simt.FAMILY,
        naive.FAMILY,
        host.FAMILY,
        cutlass.FAMILY,
        half.FAMILY,
    )
}
