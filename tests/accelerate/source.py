"""Writes a program line by line, as Python that a person can read, run and cut down."""

import contextlib
import dataclasses
import math

import jax
import numpy as np

PRELUDE = "import jax, jax.numpy as jnp\nfrom jax import lax\n"


@dataclasses.dataclass(frozen=True)
class Value:
    """An activation. `axes` lists where its batch, its channels and its spatial axes are."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    axes: tuple[int, ...]

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)

    @property
    def channels(self):
        return self.shape[self.axes[1]]

    @property
    def space(self):
        return self.axes[2:]

    def along_space(self, items, other):
        """One item for each axis: `items` on the spatial ones, and `other` on the rest."""
        placed = dict(zip(self.space, items, strict=True))
        return tuple(placed.get(axis, other) for axis in range(len(self.shape)))


@dataclasses.dataclass(frozen=True)
class Input:
    """An argument, whose entries are about `scale` in size."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    scale: float = 1


class Source:
    """A function's body so far, and the random choices that extend it.

    Attributes:
      mode: How the function will be transformed, which rules some lines out.
      values: The activations that later lines may read again.
      extras: The names of further results, of any shape and type.
      depth: How many inner functions are open.
    """

    def __init__(self, seed):
        self.rng, self.mode, self.depth = np.random.default_rng([26, seed]), None, 0
        self.lines, self.inputs, self.values, self.extras, self._count = [], [], [], [], 0
        self._scope = {}
        exec(PRELUDE, self._scope)

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def weighted(self, weights):
        shares = np.divide(list(weights.values()), sum(weights.values()))
        return list(weights)[self.rng.choice(len(shares), p=shares)]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def permutation(self, items):
        return tuple(self.rng.permutation(list(items)).tolist())

    def divisor(self, number):
        return self.pick(*(n for n in range(1, number + 1) if number % n == 0))

    def name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def input(self, prefix, shape, dtype="float32", scale=1):
        self.inputs.append(Input(self.name(prefix), tuple(shape), dtype, scale))
        return self.inputs[-1].name

    def weight(self, shape, dtype, scale=1):
        """An expression for a new float32 argument, in the type of the value that it will meet."""
        name = self.input("w", shape, scale=scale)
        return name if dtype == "float32" else f"{name}.astype('{dtype}')"

    def line(self, text):
        self.lines.append("    " * (self.depth + 1) + text)

    def let(self, expression, prefix="t"):
        """Names a value that is no activation."""
        self.line(f"{(name := self.name(prefix))} = {expression}")
        return name

    def value(self, expression, like, **changes):
        """Names an activation, which differs from `like` by these changes."""
        self.values.append(dataclasses.replace(like, name=self.let(expression, "v"), **changes))
        return self.values[-1]

    def shape_of(self, expression, value):
        """The shape of an expression that reads only this value."""
        function = eval(f"lambda {value}: {expression}", self._scope)
        return jax.eval_shape(function, jax.ShapeDtypeStruct(value.shape, value.dtype)).shape

    def extra(self, name):
        if not self.depth:
            self.extras.append(name)

    @contextlib.contextmanager
    def function(self, value, is_closed):
        """Opens an inner function of an activation. Gives its name, its argument and its weights.

        One that `is_closed` reads nothing from outside, so its weights become arguments too.
        """
        name, argument = self.name("f"), dataclasses.replace(value, name=self.name("v"))
        outer, top, known, weights = self.values, len(self.lines), len(self.inputs), []
        self.values, self.depth = [*([] if is_closed else outer), argument], self.depth + 1
        yield name, argument, weights
        weights += [each.name for each in self.inputs[known:] if is_closed]
        self.values, self.depth = outer, self.depth - 1
        self.line(f"def {name}({', '.join([argument.name, *weights])}):")
        self.lines.insert(top, self.lines.pop())
