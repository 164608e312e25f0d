"""A name for a call that is the same in every process, and differs wherever its code could."""

import io
import pickle
import types
from collections.abc import Sequence
from typing import Any

import jax

from jdnn.pallas.llvm import cache
from jdnn.primitive.form import Call
from jdnn.typing import Shaped


class _Describer(pickle.Pickler):
    """Options may hold closures. One is told by its place in the source and what it captured."""

    def reducer_override(self, value: Any) -> Any:
        if jax.export.is_symbolic_dim(value):
            return str, (str(value),)
        if not (isinstance(value, types.FunctionType) and "<" in value.__qualname__):
            return NotImplemented
        place = value.__module__, *value.__code__.co_positions()
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return tuple, ((place, captured, value.__defaults__, value.__kwdefaults__),)


def cache_key(call: Call, args: Sequence[Shaped], platform: str, x64: bool) -> str:
    """On a CPU, the call's route must already be the device that its kernels are built for."""
    options = io.BytesIO()
    describer = _Describer(options)
    describer.fast = True  # No memo, so equal options give equal bytes whichever parts they share.
    describer.dump(call.options)
    names = *call.operands, *call.tangents
    arrays = [
        (name, like.shape, like.dtype)
        for name, like in (*zip(names, args, strict=True), *call.wanted)
    ]
    return cache.key(call.form, options.getvalue(), arrays, call.route, platform, x64)
