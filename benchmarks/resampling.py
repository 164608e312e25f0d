"""Workloads for resample and resize_image."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from benchmarks.peers import Images, Runner, functional, image_runner, onnx_runner, opencv
from benchmarks.workload import (
    ACTIVATION,
    PLAIN,
    Peer,
    Workload,
    normal,
    opencv_peers,
    openvino_peers,
)

# The filter of Pillow, and of every peer that antialiases.
PILLOW = {"antialias": True, "exclude_outside": True, "cubic_a": -0.5}


def resample(
    shape: tuple[int, ...],
    size: tuple[int, ...],
    method: str = "linear",
    dtype: Any = np.float32,
    antialias: bool = False,
) -> Workload:
    n, *sizes, c = shape
    x, is_float = normal(n, c, *sizes), dtype == np.float32
    x = x if is_float else (128 + 40 * x).clip(0, 255).astype(dtype)
    linear = ("linear", "bilinear", "trilinear")[len(size) - 1]
    mode = {"nearest": "nearest-exact", "linear": linear, "cubic": "bicubic"}[method]

    graph = partial(_interpolate, size=size, method=method, antialias=antialias)
    peers = [*openvino_peers(graph, [x]), _onnx(x, size, method, antialias)]
    if len(size) == 2:
        peers += _opencv(x, size, method, antialias) + _pillow(x, size, method, antialias)
    return Workload(
        [x],
        [ACTIVATION],
        partial(jdnn.resample, size=size, method=method, **(PILLOW if antialias else {})),
        gradients=[0] if is_float else [],
        torch=lambda x: functional().interpolate(x, size, mode=mode, antialias=antialias),
        peers=peers,
        # JAX's cubic is Pillow's.
        builtin=partial(jax.image.resize, shape=(n, *size, c), method=method, antialias=antialias)
        if antialias or method != "cubic"
        else None,
        # The peers round or truncate uint8 in fixed point.
        tolerance=1e-4 if is_float else 1e-2,
    )


def resample_with_post_ops(shape: tuple[int, ...], size: tuple[int, ...]) -> Workload:
    """Linear, then the sum with a float32 map and relu, to bfloat16."""
    n, *sizes, c = shape
    arrays = normal(n, c, *sizes), normal(n, c, *size)

    def call(x: jax.Array, lateral: jax.Array, **options: Any) -> jax.Array:
        steps = [jdnn.post_ops.sum(lateral), jdnn.post_ops.eltwise("relu")]
        return jdnn.resample(x, size, post_ops=steps, dtype=jnp.bfloat16, **options)

    def torch_call(x: Any, lateral: Any) -> Any:
        return functional().interpolate(x, size, mode="bilinear").add_(lateral).relu_().bfloat16()

    def graph(opset: Any, x: Any, lateral: Any) -> Any:
        return opset.convert(opset.relu(opset.add(_interpolate(opset, x, size), lateral)), "bf16")

    return Workload(
        arrays,
        [ACTIVATION] * 2,
        call,
        gradients=range(2),
        torch=torch_call,
        peers=openvino_peers(graph, arrays, maps=range(2)),
        tolerance=1e-2,
    )


def photos(count: int, size: int, shortest: int = 300, longest: int = 1000) -> Workload:
    """RGB photos of different sizes, one call each. The copy to the padded canvas is timed too."""
    rng = np.random.default_rng(0)
    shapes = rng.integers(shortest, longest + 1, (count, 2))
    pictures = [rng.integers(0, 256, (*shape, 3), np.uint8) for shape in shapes]
    canvas = np.zeros((1, longest, longest, 3), np.uint8)

    def feed(program: Callable[..., jax.Array]) -> np.ndarray:
        resized = np.empty((count, size, size, 3), np.uint8)
        for k, (height, width) in enumerate(shapes):
            canvas[0, :height, :width] = pictures[k]
            resized[k : k + 1] = program(canvas, np.array([[0, 0, height, width]], np.int32))
        return resized

    def pillow() -> Runner:
        images = list(map(importlib.import_module("PIL.Image").fromarray, pictures))
        return lambda: [Images([image.resize((size, size)) for image in images], count)]

    return Workload(
        [np.moveaxis(canvas, -1, 1), np.array([[0, 0, longest, longest]], np.int32)],
        [ACTIVATION, PLAIN],
        lambda x, crop, **options: jdnn.resize_image(x, size, crop=crop, **options),
        peers=[Peer("Pillow", pillow, channels_last=True)],
        tolerance=0,
        feed=feed,
    )


def _interpolate(
    opset: Any, x: Any, size: tuple[int, ...], method: str = "linear", antialias: bool = False
) -> Any:
    return opset.interpolate(
        x,
        np.array(size),
        f"bi{method}_pillow" if antialias else method.replace("linear", "linear_onnx"),
        "sizes",
        nearest_mode="round_prefer_ceil",
        cube_coeff=-0.5 if antialias else -0.75,
        axes=np.arange(2, 2 + len(size)),
    )


def _onnx(x: np.ndarray, size: tuple[int, ...], method: str, antialias: bool) -> Peer:
    inputs = x, None, None, np.array([*x.shape[:2], *size])
    attributes: dict[str, Any] = {"mode": method, "nearest_mode": "round_prefer_ceil"}
    if antialias:
        attributes |= {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}
    run = partial(onnx_runner, "Resize", inputs, opset=19, constants=[3], **attributes)
    return Peer("ONNX Runtime", run)


def _opencv(x: np.ndarray, size: tuple[int, ...], method: str, antialias: bool) -> list[Peer]:
    flag = f"INTER_{method.replace('nearest', 'nearest_exact').upper()}"

    def resize(image: np.ndarray, _: int) -> np.ndarray:
        cv2 = opencv()
        return cv2.resize(image, size[::-1], interpolation=getattr(cv2, flag))

    return [] if antialias else opencv_peers(resize, x, interleaves=range(2, 129))


def _pillow(x: np.ndarray, size: tuple[int, ...], method: str, antialias: bool) -> list[Peer]:
    """Pillow holds RGB or grey images. It always antialiases, which a growing linear hides."""
    grows = all(np.greater_equal(size, x.shape[2:]))
    is_rgb = x.shape[1] == 3 and x.dtype == np.uint8
    same_filter = antialias or method == "nearest" or (method == "linear" and grows)

    def make() -> Runner:
        pillow = importlib.import_module("PIL.Image")
        flag = pillow.Resampling["NEAREST" if method == "nearest" else f"BI{method.upper()}"]
        return image_runner(
            lambda image, _: image.resize(size[::-1], flag),
            x,
            interleaved=is_rgb,
            load=pillow.fromarray,
        )

    return [Peer("Pillow", make, is_rgb)] if same_filter and (is_rgb or x.shape[1] == 1) else []
