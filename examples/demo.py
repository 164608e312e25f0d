"""Pools boxes from a photograph, and learns the offsets of a deformable convolution to unwarp it.

python examples/demo.py [your image] [--out demo.png]
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image, ImageOps
from skimage import data

import jdnn

LONGEST_SIDE, KNOTS, STEPS = 256, 12, 300
# x1, y1, x2, y2, as fractions of the picture.
BOXES = np.float32([[0.30, 0.08, 0.58, 0.40], [0.69, 0.02, 0.93, 0.56], [0.22, 0.65, 0.44, 0.86]])
COLOURS = ("tab:cyan", "yellow", "lime")


def load(path: str | None) -> jax.Array:
    """[1, H, W, 3] in [0, 1]."""
    try:
        pixels = (
            ImageOps.exif_transpose(Image.open(path)).convert("RGB") if path else data.astronaut()
        )
    except OSError as error:
        raise SystemExit(f"cannot read {path} as an image: {error}") from None
    image = np.asarray(pixels, np.float32)[None] / 255
    size = [max(round(n * LONGEST_SIDE / max(image.shape[1:3])), 8) for n in image.shape[1:3]]
    return jdnn.resample(image, size, antialias=True)


def report(name: str, function: Callable[..., Any], *args: Any) -> None:
    """Prints the time of a call on the default route and on XLA, and the kernels that it ran."""
    cells = []
    for route in (None, "xla"):
        run, times = jax.jit(partial(function, implementation=route)), []
        for _ in range(11):
            start = time.perf_counter()
            jax.block_until_ready(run(*args))
            times.append(time.perf_counter() - start)
        cells.append(f"{statistics.median(times) * 1e3:8.2f} ms")
        if route is None:
            kernels = sorted(
                set(re.findall(r"@jdnn_(\w+)_[0-9a-f]{16}", run.lower(*args).as_text()))
            )
    taken = f"Pallas kernels: {', '.join(kernels)}" if kernels else "XLA"
    print(f"{name:28}{cells[0]}  (plain XLA {cells[1].strip()})  {taken}")


def move(image: jax.Array, offset: jax.Array, **options: Any) -> jax.Array:
    """A deformable convolution whose 1x1 kernel is the identity: it only moves pixels."""
    return jdnn.deform_conv(image, offset, jnp.eye(3)[None, None], **options)


def smooth_field(knots: jax.Array, image: jax.Array) -> jax.Array:
    return jdnn.resample(knots, image.shape[1:3], method="cubic", coordinates="align_corners")


def loss(offset: jax.Array, warped: jax.Array, image: jax.Array, **options: Any) -> jax.Array:
    return jnp.mean((move(warped, offset, **options) - image) ** 2)


def learn(warped: jax.Array, image: jax.Array) -> tuple[jax.Array, list[float]]:
    """Gradient descent with momentum on a smooth field of offsets, which starts at zero."""

    @jax.jit
    def step(knots: jax.Array, velocity: jax.Array, rate: float) -> tuple[jax.Array, ...]:
        value, slope = jax.value_and_grad(lambda k: loss(smooth_field(k, image), warped, image))(
            knots
        )
        velocity = 0.9 * velocity + 0.1 * jnp.sign(slope)
        return knots - rate * velocity, velocity, value

    knots = velocity = jnp.zeros((1, KNOTS, KNOTS, 2))
    losses = []
    for index in range(STEPS):
        knots, velocity, value = step(knots, velocity, 0.15 * (1 - index / STEPS))
        losses.append(float(value))
        if index % 60 == 0 or index == STEPS - 1:
            print(f"step {index:3}  loss {value:.5f}")
    return smooth_field(knots, image), losses


def draw(pictures: dict[str, Any], rois: np.ndarray, losses: list[float], path: str) -> None:
    figure = Figure(figsize=(13, 7), layout="constrained")
    *panels, curve = figure.subplots(2, 4).flat
    for panel, (title, picture) in zip(panels, pictures.items(), strict=True):
        panel.imshow(np.clip(picture, 0, 1), interpolation="nearest")
        panel.set(title=title, xticks=[], yticks=[])
    for (_, x1, y1, x2, y2), colour in zip(rois, COLOURS, strict=True):
        panels[0].add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, lw=2))
    curve.semilogy(losses)
    curve.set(title="Loss", xlabel="step")
    figure.savefig(path, dpi=80)
    print(f"saved {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", help="by default, a photograph from scikit-image")
    parser.add_argument("--out", default="demo.png")
    options = parser.parse_args()
    image = load(options.image)
    _, height, width, _ = image.shape

    fractions = np.c_[np.zeros(len(BOXES), np.float32), BOXES]
    rois = fractions * np.float32([1, width, height, width, height])
    pools = {
        "roi_pool, max": partial(jdnn.roi_pool, rois=rois, output_size=28),
        "roi_pool, bilinear": partial(
            jdnn.roi_pool, rois=fractions, output_size=28, method="bilinear"
        ),
        "roi_align": partial(jdnn.roi_align, rois=rois, output_size=28, aligned=True),
    }
    pictures = {"Photograph and boxes": image[0]}
    for name, pool in pools.items():
        pictures[name] = np.vstack(pool(image))
        report(name, pool, image)
        report("  and its gradient", jax.grad(lambda x, f=pool, **k: (f(x, **k) ** 2).sum()), image)

    # The warp leaves the frame where it is, so nothing is pushed out of the picture.
    knots = np.pad(
        np.random.default_rng(0).uniform(-8, 8, (1, 4, 4, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    warp = smooth_field(knots, image)
    warped = move(image, warp)
    report("deform_conv", move, warped, warp)
    report("  and its gradient", jax.grad(loss), warp, warped, image)
    offset, losses = learn(warped, image)
    pictures["Warped"] = warped[0]
    pictures["Undone by learned offsets"] = move(warped, offset)[0]
    pictures["Offsets: dy in red, dx in green"] = (
        jnp.pad(offset[0] / 20, [(0, 0), (0, 0), (0, 1)]) + 0.5
    )
    draw(pictures, rois, losses, options.out)


if __name__ == "__main__":
    main()
