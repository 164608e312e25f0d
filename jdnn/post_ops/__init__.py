"""oneDNN's post-ops: steps that the float convolutions and `resample` apply to their result.

Pass a list of them as `post_ops`. They run in order on a value v of at least float32, which is
converted once at the end. Each operand is a scalar, a vector with one entry per channel, or an
array of the result's rank and layout whose sizes are the result's or 1. Operands are traced: a
new value does not recompile, and gradients reach them.

Example:
  >>> steps = [jdnn.post_ops.binary("mul", 100.0), jdnn.post_ops.eltwise("relu")]
  >>> x = jnp.array([-1.0, 0.5, 3.0]).reshape(1, 3, 1)
  >>> jdnn.resample(x, 3, post_ops=steps, dtype=jnp.uint8).ravel().tolist()
  [0, 50, 255]
"""

import inspect
import numbers
from collections.abc import Sequence

from jax.typing import ArrayLike

from jdnn import checks
from jdnn.post_ops.chain import BINARY, PostOp
from jdnn.post_ops.eltwise import ALGORITHMS, OTHER_NAMES
from jdnn.typing import Shaped

__all__ = ["binary", "eltwise", "prelu", "sum"]


# A number, an array or a `Blocked`.
_Operand = ArrayLike | Sequence[float] | Shaped


def _step(name: str, **operands: object) -> PostOp:
    return PostOp(name, {key: checks.traceable(key, value) for key, value in operands.items()})


def eltwise(name: str, alpha: _Operand | None = None, beta: _Operand | None = None) -> PostOp:
    """One of oneDNN's eltwise algorithms. An omitted alpha or beta gives its ordinary form.

    | name | result | defaults |
    | --- | --- | --- |
    | relu | v if v > 0, else α·v | α = 0 |
    | elu | v if v > 0, else α·(exp(v) - 1) | α = 1 |
    | linear | α·v + β | α = 1, β = 0 |
    | clip, clip_v2 | min(max(v, α), β); only clip passes a gradient at β | no bound |
    | pow | α·v^β | α = 1, β = 1 |
    | swish | v·logistic(α·v) | α = 1 |
    | soft_relu | log(1 + exp(α·v))/α | α = 1 |
    | hardsigmoid | h = min(max(α·v + β, 0), 1) | α = 1/6, β = 0.5 |
    | hardswish | v·h | α = 1/6, β = 0.5 |
    | round | to the nearest integer, halves to even | |
    | abs, exp, gelu_erf, gelu_tanh, log, logistic, mish, sqrt, square, tanh | as named | |

    oneDNN's names that end in "_use_dst_for_bwd" are accepted, and so is a 0 for a parameter
    that the algorithm lacks. So are "silu", "sigmoid", "softplus", "hard_sigmoid", "hard_swish" and
    "hard_silu", and any name in capitals. NaN stays NaN.
    """
    if isinstance(name, str):
        name = OTHER_NAMES.get(name.lower(), name.lower())
    checks.choice("name", name, ALGORITHMS)
    taken, given = inspect.signature(ALGORITHMS[name]).parameters, {}
    for key, value in (("alpha", alpha), ("beta", beta)):
        if value is not None and key in taken:
            given[key] = value
        elif value is not None and not (isinstance(value, numbers.Real) and value == 0):
            raise ValueError(f"{key} is {value!r}, but must be omitted: {name!r} has none")
    crossed = isinstance(alpha, numbers.Real) and isinstance(beta, numbers.Real) and alpha > beta
    if name.startswith("clip") and crossed:
        raise ValueError(f"alpha is {alpha}, but must not exceed beta, {beta}, in {name!r}")
    if name == "soft_relu" and isinstance(alpha, numbers.Real) and alpha == 0:
        raise ValueError("alpha is 0, but must not be in 'soft_relu', which divides by it")
    return _step(name, **given)


def binary(name: str, other: _Operand, *, where: _Operand | None = None) -> PostOp:
    """v `name` other, for add, sub, mul, div, min and max.

    ge, gt, le, lt, eq and ne give 1 or 0. select keeps v if `where` is not 0, and takes other if
    it is.
    """
    checks.choice("name", name, BINARY)
    if (name == "select") != (where is not None):
        raise ValueError(
            f'where must be given if and only if name is "select", and name is {name!r}'
        )
    return _step(name, other=other, **({} if where is None else {"where": where}))


def sum(old: _Operand, scale: _Operand = 1.0, zero_point: _Operand = 0.0) -> PostOp:
    """v + scale·(old - zero_point), where `old` is what oneDNN's destination would have held."""
    return _step("sum", old=old, scale=scale, zero_point=zero_point)


def prelu(weight: _Operand) -> PostOp:
    """v if v >= 0, else weight·v."""
    return _step("prelu", weight=weight)
