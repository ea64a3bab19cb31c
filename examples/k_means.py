"""Lloyd's k-means in plain JAX, in which the distances from points to centres are never stored.

Draws the clusters in k_means.png, or in the file that is the argument. Needs the `plot` extra.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

import jax_gemm

STEPS = 20
DRAWN = 20_000  # points


def make_points(count: int) -> np.ndarray:
    """Along a noisy spiral."""
    rng = np.random.default_rng(0)
    turn = np.sqrt(rng.uniform(0, 1, count))
    spiral = turn[:, None] * np.stack([np.cos(14 * turn), np.sin(14 * turn)], 1)
    return (spiral + rng.normal(0, 0.04, (count, 2))).astype("float32")


def nearest(points: jax.Array, centres: jax.Array) -> jax.Array:
    # The points' own squares are the same for every centre.
    products = jnp.matmul(points, centres.T, precision="highest")
    return ((centres * centres).sum(1) - 2 * products).argmin(1)


def k_means(points: jax.Array, centres: jax.Array) -> tuple[jax.Array, jax.Array]:
    def step(_: jax.Array, centres: jax.Array) -> jax.Array:
        labels = nearest(points, centres)
        counts = jnp.bincount(labels, length=len(centres))[:, None]
        sums = jax.ops.segment_sum(points, labels, len(centres))
        return jnp.where(counts > 0, sums / counts, centres)

    centres = jax.lax.fori_loop(0, STEPS, step, centres)
    return centres, nearest(points, centres)


def draw(points: np.ndarray, centres: np.ndarray, labels: np.ndarray, path: str) -> None:
    figure = Figure(figsize=(6, 6), layout="constrained")
    axes = figure.subplots()
    axes.scatter(*points.T, c=labels % 20, s=4, cmap="tab20", linewidths=0)
    axes.scatter(*centres.T, c="black", s=12)
    axes.set(aspect="equal", title=f"{len(centres)} clusters after {STEPS} steps")
    figure.savefig(path)


def main() -> None:
    count, clusters = (2**20, 256) if jax.default_backend() == "gpu" else (2**13, 40)
    points = make_points(count)
    clustered = jax.jit(jax_gemm.accelerate(k_means))
    report = jax_gemm.explain(clustered)(points, points[:clusters])
    print("ran on:", ", ".join({x.implementation for x in report.products}))
    centres, labels = map(np.asarray, clustered(points, points[:clusters]))
    points, labels = points[:DRAWN], labels[:DRAWN]
    draw(points, centres, labels, sys.argv[1] if sys.argv[1:] else "k_means.png")

    distances = ((points[:, None].astype("float64") - centres) ** 2).sum(-1)
    if (distances[np.arange(len(points)), labels] - distances.min(1)).max() > 1e-5:
        sys.exit("some points are not with their nearest centre")
    print("the answer is right")


if __name__ == "__main__":
    main()
