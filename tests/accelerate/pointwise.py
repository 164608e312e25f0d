"""Random elementwise work, sums, norms and products, as in `windowed`. They keep the shape."""

import math

_ACTIVATIONS = [
    *["jax.nn.relu({0})"] * 5,
    "jax.nn.relu6(3 * {0})",
    "jax.nn.silu({0})",
    "jax.nn.gelu({0})",
    "jax.nn.gelu({0}, approximate=False)",
    "jax.nn.hard_swish({0})",
    "jax.nn.leaky_relu({0}, 0.1)",
    "jax.nn.elu({0})",
    "jax.nn.softplus({0})",
    "jax.nn.sigmoid({0})",
    "jnp.tanh({0})",
    "jnp.maximum({0}, 0)",
    "jnp.minimum({0}, 0.5)",
    "jnp.clip({0}, -1, 1)",
    "jnp.abs({0})",
    "jnp.sin({0})",
    "jnp.exp(-jnp.square({0}))",
    "jnp.log1p({0} ** 2)",
    "jnp.sqrt(1 + {0} * {0})",
    "jnp.tanh({0}) ** 3",
    "(1 + jnp.abs({0})) ** 0.7",
    "{0} / (1 + jnp.abs({0}))",
    "jnp.sign({0}) * 0.5 - {0}",
    "jnp.where({0} > 0.5, {0}, 0)",
    "jnp.where(jnp.isfinite({0}), {0}, 1)",
    "{0} + lax.stop_gradient(jnp.round({0}) - {0})",
]


def activation(s, v):
    return s.value(s.pick(*_ACTIVATIONS).format(v), v)


def _some_axes(s, v):
    return tuple(sorted(s.permutation(v.axes)[: s.integer(1, len(v.axes))]))


def _broadcast(s, v, axes):
    """A new weight that varies along these axes, spread over the others in one of three ways."""
    weight = s.weight([v.shape[axis] for axis in axes], v.dtype)
    others = tuple(axis for axis in range(len(v.shape)) if axis not in axes)
    return s.pick(
        f"jnp.expand_dims({weight}, {others})",
        f"{weight}.reshape{tuple(n if k in axes else 1 for k, n in enumerate(v.shape))}",
        f"lax.broadcast_in_dim({weight}, {v.shape}, {axes})",
    )


def affine(s, v):
    axes = s.pick(*[v.axes[1:2]] * 4, (), _some_axes(s, v))
    form = s.pick("{v} + {a}", "{a} - {v}", "{v} * {a}", "{v} / (1 + {a} ** 2)", "{v} * {a} + {b}")
    weights = {key: _broadcast(s, v, axes) for key in "ab" if f"{{{key}}}" in form}
    return s.value(form.format(v=v, **weights), v)


def combine(s, v):
    """Reads an earlier value again, or else a new argument."""
    earlier = [u for u in s.values if u.shape == v.shape and u != v]
    other = f"{s.pick(*earlier)}.astype('{v.dtype}')" if earlier else s.weight(v.shape, v.dtype)
    forms = "{0} + {1}", "{0} + {1}", "{1} - {0}", "{0} * jnp.tanh({1})", "jnp.maximum({0}, {1})"
    return s.value(s.pick(*forms, "jnp.where({1} > 0, {0}, -{1})").format(v, other), v)


def norm(s, v):
    """Batch, instance, layer or group norm, with either formula for the variance."""
    batch, channels, *space = v.axes
    kind = s.pick("batch", "batch", "instance", "layer", "group")
    axes = {"batch": (batch, *space), "layer": (channels,)}.get(kind, space)
    x = v if v.dtype == "float32" else s.let(f"{v}.astype('float32')")
    if kind == "group":
        shape, groups = list(v.shape), s.divisor(v.channels)
        shape[channels : channels + 1] = groups, v.channels // groups
        x = s.let(f"{x}.reshape{tuple(shape)}")
        axes = channels + 1, *(axis + (axis > channels) for axis in space)
    axes = tuple(sorted(axes))
    mean = s.let(f"{x}.mean({axes}, keepdims=True)")
    shortcut = f"jnp.maximum(jnp.square({x}).mean({axes}, keepdims=True) - {mean} ** 2, 0)"
    variance = s.let(s.pick(f"{x}.var({axes}, keepdims=True)", shortcut))
    if s.chance(0.3):
        s.extra(variance)
    scaled = s.pick(f"* lax.rsqrt({variance} + 1e-3)", f"/ jnp.sqrt({variance} + 1e-3)")
    y = s.value(f"(({x} - {mean}) {scaled}).reshape{v.shape}.astype('{v.dtype}')", v)
    return affine(s, y) if s.chance(0.7) else y


def excite(s, v):
    """Squeeze-and-excite."""
    mean = s.let(f"{v}.mean({v.space})" + ".T" * (v.axes[0] > v.axes[1]))
    down = s.weight((v.channels, 4), v.dtype, v.channels**-0.5)
    gate = f"jax.nn.sigmoid(jax.nn.silu({mean} @ {down}) @ {s.weight((4, v.channels), v.dtype)})"
    gate = s.let(gate + ".T" * (v.axes[0] > v.axes[1]))
    return s.value(f"{v} * jnp.expand_dims({gate}, {v.space})", v)


def reduce(s, v):
    """A reduction over any axes, which is a result, or is broadcast back, or both."""
    axes, kind = _some_axes(s, v), s.pick("sum", "sum", "sum", "mean", "max", "min")
    if s.chance(0.15):
        return s.value(f"jax.nn.softmax({v}, {s.pick(*v.axes)}) * 4", v)
    term = s.pick("{0}", "({0} * {0})", "jnp.abs({0})", "jnp.ones_like({0})").format(v)
    total = s.let(f"{term}.astype('float32').{kind}({axes})")
    if s.chance(0.6):
        s.extra(total)
        if not s.depth and s.chance(0.5):
            return v
    count = math.prod(v.shape[axis] for axis in axes) if kind == "sum" else 1
    back = f"jnp.expand_dims({total} / {count}, {axes}).astype('{v.dtype}')"
    return s.value(s.pick(f"{v} - {back}", f"{v} * jnp.tanh({back})"), v)


def discrete(s, v):
    """Passes through booleans or integers."""
    axis, kind = s.pick(*v.axes), s.pick("mask", "dropout", "position", "quantize", "count")
    if kind == "dropout":
        shape = s.pick(v.shape, [n if k in v.axes[:2] else 1 for k, n in enumerate(v.shape)])
        return s.value(f"jnp.where({s.input('keep', shape, 'bool')}, {v} / 0.5, 0)", v)
    if kind == "position":
        index = f"lax.broadcasted_iota('int32', {v.shape}, {axis})"
        return s.value(f"{v} * ({index} % 3 - 1).astype('{v.dtype}')", v)
    if kind == "quantize":
        whole = s.pick("int8", "int32", "uint8")
        low = 0 if whole == "uint8" else -100
        s.extra(levels := s.let(f"jnp.clip({v} * 8, {low}, 100).astype('{whole}')"))
        return s.value(f"{v} + ({levels} // 3).astype('{v.dtype}') / 8", v)
    mask = s.let(
        s.pick("{0} > 0", "({0} >= -1) & ({0} != 0)", "~({0} < 0.5) | ({0} == 0)").format(v)
    )
    s.extra(s.let(f"{mask}.sum({_some_axes(s, v)})") if kind == "count" else mask)
    return s.value(f"{v} * {mask}.astype('{v.dtype}')", v)


def dense(s, v):
    """A product along the channels, or along another axis that is short."""
    axis = s.pick(*[v.axes[1]] * 3, *(k for k in v.axes if v.shape[k] <= 160))
    weight = s.weight([v.shape[axis]] * 2, v.dtype, v.shape[axis] ** -0.5)
    product = f"lax.dot_general({v}, {weight}, (({(axis,)}, ({s.pick(0, 1)},)), ((), ())))"
    return s.value(f"jnp.moveaxis({product}, -1, {axis})", v)


def cast(s, v):
    dtype = s.pick("bfloat16", "bfloat16", "float16") if v.dtype == "float32" else "float32"
    other = s.value(f"{v}.astype('{dtype}')", v, dtype=dtype)
    return s.value(f"{other}.astype('{v.dtype}')", v) if s.depth or s.chance(0.3) else other
