"""Guesses at what a user meant, to add to an error."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
from jax import Array

from jdnn import checks

# What PyTorch, ONNX, TensorFlow and OpenCV call some of jdnn's arguments.
_OTHER_NAMES = {
    "cval": "fill",
    "borderValue": "fill",
    "fill_value": "fill",
    "input": "x",
    "boxes": "rois",
    "mode": "method",
    "interpolation": "method",
    "scale_factor": "scale",
    "output_size": "size",
    "shape": "size",
    "align_corners": "coordinates",
    "kernel_size": "window",
    "pool_size": "window",
    "data_format": "layout",
}
# The arrays whose first axis counts neither images nor boxes.
_UNBATCHED = ("weight", "bias", "threshold")


def for_call(
    function: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    error: TypeError,
) -> str:
    """Why these arguments do not fit the function's signature."""
    name, parameters = function.__name__, inspect.signature(function).parameters
    by_name = [f"{key}=" for key, p in parameters.items() if p.kind is p.KEYWORD_ONLY]
    if len(args) > (positional := len(parameters) - len(by_name)):
        return (
            f"{name} takes {positional} positional arguments, but got {len(args)}; "
            f"the others go by name: {', '.join(by_name)}"
        )
    unknown = next((key for key in kwargs if key not in parameters), None)
    if unknown is None:
        return f"{name}: {error}"
    guesses = _OTHER_NAMES.get(unknown), *difflib.get_close_matches(unknown, parameters)
    meant = next((guess for guess in guesses if guess in parameters), None)
    advice = f"did you mean {meant}=?" if meant else f"its options are {', '.join(by_name)}"
    return f"{name} has no argument {unknown!r}; {advice}"


def for_shapes(
    function: Callable[..., object],
    arguments: Mapping[str, object],
    activations: Sequence[str],
    has_layout: bool,
) -> str:
    """Tries the call with each of the usual slips mended, and names the first that fits."""

    def fits(changes: Mapping[str, object]) -> bool:
        try:
            function(**{**arguments, **changes})
        except (TypeError, ValueError):
            return False
        return True

    (other,) = set(checks.LAYOUTS) - {arguments.get("layout", "channels_last")}
    if has_layout and fits({"layout": other}):
        return f'. The arrays would fit layout="{other}"'
    # With fewer axes an array is a bias or a list of boxes, and has no batch axis to lack.
    batched = {
        name: array[None]
        for name in activations
        if isinstance(array := arguments.get(name), Array)
        and array.ndim >= (2 if name == activations[0] else 3)
    }
    for names in (*([name] for name in batched), list(batched)):
        if names and fits({name: batched[name] for name in names}):
            lack = "seems to lack its" if len(names) == 1 else "seem to lack their"
            return f". {' and '.join(names)} {lack} batch axis: pass {names[0]}[None]"
    return ""


def for_symbolic_sizes(
    operator: str, arguments: Mapping[str, object], arrays: Collection[str], error: Exception
) -> str | None:
    """Names the axes and options whose symbolic sizes, as in `jax.export`, caused an error.

    The likeliest come first: channels, then pixels. Batches and boxes are never the cause.
    """
    if str(error).split(" ")[0] in arguments:  # One of jdnn's own, which names its argument.
        return None
    channels = 1 if arguments.get("layout") == "channels_first" else -1
    found: dict[bool, list[str]] = {True: [], False: []}
    for name, value in arguments.items():
        for leaf in jax.tree.leaves(value):
            shape = leaf.shape if name in arrays and isinstance(leaf, Array) else ()
            for axis, size in enumerate(shape):
                is_batch = axis == 0 and name not in _UNBATCHED
                if jax.export.is_symbolic_dim(size) and not is_batch:
                    is_channels = axis == channels % len(shape)
                    found[is_channels].append(f"axis {axis} of {name} has the symbolic size {size}")
            if jax.export.is_symbolic_dim(leaf):
                found[False].append(f"{name} holds the symbolic size {leaf}")
    causes = found[True] or found[False]
    return f"{' and '.join(causes)}, but {operator} needs a number there" if causes else None
