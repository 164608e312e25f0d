"""Lets `jax.checkpoint`'s policies, such as `dots_saveable`, keep the results of convolutions.

A policy knows a convolution only by `lax`'s primitive. So it is asked about a call that multiplies
matrices twice: as the call is, and as one of those.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.ad_checkpoint import Recompute
from jax.extend.core import JaxprEqn, Var

Policy = Callable[..., object]


def split(
    policy: Policy, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """JAX's rule for dividing an equation between the forward and the backward pass.

    An operand is `unknown` if it depends on a tangent, and `at_hand` if the backward pass has it.
    Returns the equation for each pass, the same two facts about each result, and what to store.
    """
    count, is_unknown = len(eqn.outvars), any(unknown)
    if not is_unknown and _is_saved(policy, eqn):
        return eqn, None, [False] * count, [False] * count, []
    operands = zip(eqn.invars, at_hand, strict=True)
    stored = [var for var, is_at_hand in operands if isinstance(var, Var) and not is_at_hand]
    return None if is_unknown else eqn, eqn, [is_unknown] * count, [True] * count, stored


def _is_saved(policy: Policy, eqn: JaxprEqn) -> bool:
    call, avals = eqn.params["call"], [var.aval for var in eqn.invars]
    answers = [policy(eqn.primitive, *avals, **eqn.params)]
    if hasattr(call.options, "precision"):  # Only a matrix product has one.
        operands, _ = call.named(avals)
        factors = [aval for name, aval in operands if call.form.is_linear_in(name)]
        answers.append(policy(lax.conv_general_dilated_p, *factors, **_convolution_parameters()))
    return any(answer and answer is not Recompute for answer in answers)


@functools.cache
def _convolution_parameters() -> dict[str, Any]:
    """Those of a plain convolution, for a policy that reads them."""
    like = jax.ShapeDtypeStruct((1, 1, 1), np.float32)
    return jax.make_jaxpr(lambda x: lax.conv(x, x, (1,), "VALID"))(like).eqns[-1].params
