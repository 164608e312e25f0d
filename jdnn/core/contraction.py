"""One use of a form: which of its factors is wanted, from which arrays."""

import dataclasses
from typing import Any

import numpy as np

from jdnn.core.form import Form, Implementation
from jdnn.pallas.machine import Machine


@dataclasses.dataclass(frozen=True)
class Contraction:
    """The static half of a call: which factor of which form is wanted, and how.

    When several of a form's shared gradients are asked for, each term of the tangent lists them
    in `together`, names the operand that is its `tangent`, and carries the value which that
    replaced as "primal". The terms' transposes can then make the very same call of one kernel,
    and XLA merges the calls.
    """

    form: Form
    missing: str
    shape: tuple[int, ...]
    dtype: np.dtype
    implementation: Implementation | Machine
    options: tuple[tuple[str, Any], ...]
    motions: tuple[str, ...] = ()
    together: tuple[str, ...] = ()
    tangent: str | None = None

    @property
    def factors(self) -> dict[str, str]:
        return {**self.form.factors, **{m: self.form.plan["coordinates"] for m in self.motions}}

    @property
    def operands(self) -> dict[str, str]:
        """The names and labels of the arrays from which the missing factor is computed."""
        arrays = {**self.factors, **self.form.plan}
        if self.tangent:
            arrays["primal"] = arrays[self.tangent]
        return {name: labels for name, labels in arrays.items() if name != self.missing}

    @property
    def labels(self) -> str:
        return self.factors[self.missing]
