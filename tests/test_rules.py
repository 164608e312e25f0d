"""The rules that every operator keeps, on every route."""

import itertools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.pallas.cpu.machine import Cpu
from tests.examples import (
    BATCHED,
    BOXES,
    EXAMPLES,
    FILTERS,
    MAP,
    Example,
    channels_first,
    differentiable_examples,
    every_example,
    over_examples,
    over_routes,
)
from tests.support import (
    CPU_MACHINES,
    HOST,
    all_routes,
    assert_close,
    assert_matches_reference,
    cpu_only,
    moving,
    normal,
    step,
)

SAME_FORM_AS_ANOTHER = ("deform_conv depthwise", "roi_align", "roi_pool bilinear", "grid_sample")
with_layout = over_examples(lambda name, example: example.has_layout)


@over_routes()
def test_values_and_gradients(example, route):
    assert_matches_reference(example.on(route), example.reference, example.arrays, example.wrt)


@cpu_only
@pytest.mark.parametrize("machine", CPU_MACHINES)
@every_example
def test_other_machines(example, machine):
    if machine == "avx2" and CPU_MACHINES[machine].target.vector_bytes == HOST.vector_bytes:
        pytest.skip("this is the host's best, which every other test runs")
    call = example.on(CPU_MACHINES[machine])
    assert_matches_reference(call, example.reference, example.arrays, example.wrt)


@cpu_only
@differentiable_examples
def test_the_same_bits_however_the_work_is_shared_out(example):
    one, many = (step(example.on(Cpu(HOST, n)), example.arrays, example.wrt) for n in (1, 37))
    chex.assert_trees_all_equal(one, many)


# Odd numbers of channels, which the convolutions' examples have only in each group.
ODD = {
    "deform_conv odd": (jdnn.deform_conv, [(1, 3, 3, 5), (1, 2, 2, 8), (2, 2, 5, 7)]),
    "conv_transpose odd": (jdnn.conv_transpose, [(1, 3, 3, 5), (2, 2, 7, 5)]),
}
ODD = {
    k: Example(f, None, [normal(*s) for s in shapes], [], (0,)) for k, (f, shapes) in ODD.items()
}


@cpu_only
@pytest.mark.parametrize("name", EXAMPLES | ODD)
def test_the_default_is_compiled_in_both_directions(name):
    example = (EXAMPLES | ODD)[name]

    def kernels(function):
        return set(re.findall(r"@(jdnn_\w+)", jax.jit(function).lower(*example.arrays).as_text()))

    def gradient(*arrays):
        loss = moving(lambda *arrays: example.call(*arrays).sum(), arrays, [0])
        return jax.grad(loss)(arrays[0])

    assert kernels(example.call)
    assert not kernels(example.on("xla"))
    assert not example.wrt or kernels(gradient) - kernels(example.call)


@cpu_only
@pytest.mark.parametrize("name", ["deform_conv", "grid_sample", "deform_attention"])
def test_shared_gradients_take_one_call(name):
    example = EXAMPLES[name]
    gradients = jax.jit(jax.grad(lambda *arrays: example.call(*arrays).sum(), example.wrt))
    text = gradients.lower(*example.arrays).compile().as_text()
    assert len(re.findall(r'target="jdnn_\w+_back_', text)) == 1


@with_layout
def test_channels_first_and_blocked(example):
    expected = channels_first(example.reference(*example.arrays), MAP)
    arrays = list(map(channels_first, example.arrays, example.kinds))
    assert_close(example.call(*arrays, layout="channels_first"), expected)

    arrays[0] = jdnn.to_blocked(example.arrays[0], "nChw8c")
    y = example.call(*arrays)
    assert (y.tag, y.shape) == ("nChw8c", expected.shape)
    wanted = jdnn.to_blocked(expected.astype(y.dtype), "nChw8c", layout="channels_first").data
    assert_close(y.data, wanted)
    assert not np.asarray(y.data)[:, -1, ..., y.channels % 8 or 8 :].any()


@over_examples(lambda name, example: FILTERS in example.kinds or name == "binarize")
def test_the_other_layout_is_suggested(example):
    arrays = list(map(channels_first, example.arrays, example.kinds))
    hint = 'would fit layout="channels_first"' if FILTERS in example.kinds else "threshold has"
    with pytest.raises(ValueError, match=hint):
        example.call(*arrays)


@over_routes(lambda name, example: example.arrays[0].dtype == np.float32)
def test_half_types(example, route):
    # Each example takes one of the two types on each route, and so both in all.
    dtype = (jnp.bfloat16, jnp.float16)[(len(example.arrays) + (route == "xla")) % 2]
    # Boxes stay float32: rounded ones would put samples exactly on the kinks.
    coordinates = {1} if example.wrt and FILTERS not in example.kinds[:2] else set()
    arrays = [a if k in coordinates else a.astype(dtype) for k, a in enumerate(example.arrays)]
    assert jax.eval_shape(example.call, *arrays).dtype == (dtype if example.wrt else jnp.uint8)
    smooth = [k for k in example.wrt if k or example is not EXAMPLES["roi_pool max"]]
    precision = dtype if example.wrt else None
    assert_matches_reference(example.on(route), example.reference, arrays, smooth, precision)


@over_routes()
def test_float64(example, route, x64):
    """Gradients in float64 are checked with the second derivatives."""
    arrays = [a.astype(np.float64) if a.dtype == np.float32 else a for a in example.arrays]
    assert_matches_reference(example.on(route), example.reference, arrays)


@every_example
def test_x64_does_not_widen_float32(example, x64):
    y = example.call(*example.arrays)
    assert y.dtype.itemsize <= 4
    assert_close(y, example.reference(*example.arrays))


@over_examples(lambda name, example: example.wrt and name != "resample")
def test_integer_images_become_float32(example):
    x = (4 * example.arrays[0]).astype(np.int8)
    assert jax.eval_shape(example.call, x, *example.arrays[1:]).dtype == jnp.float32


@over_routes()
def test_empty_batch_or_boxes(example, route):
    cut = (BOXES,) if BOXES in example.kinds else (MAP, BATCHED)
    arrays = [a[:0] if k in cut else a for a, k in zip(example.arrays, example.kinds, strict=True)]
    shape = jax.eval_shape(example.call, *example.arrays).shape
    assert example.on(route)(*arrays).shape == (0, *shape[1:])
    if example.wrt:
        _, _, gradients = step(example.on(route), arrays, example.wrt)
        chex.assert_trees_all_equal(gradients, tuple(np.zeros_like(arrays[k]) for k in example.wrt))


@every_example
def test_vmap_of_each_argument_and_of_all(example):
    """The rule is the same on every route: it only reshapes a contraction's operands."""
    count = len(example.arrays)
    for mapped in dict.fromkeys([*((k,) for k in range(count)), tuple(range(count))]):
        other = [a[::-1] if k in mapped else a for k, a in enumerate(example.arrays)]
        stacks = [np.stack([example.arrays[k], other[k]], axis=1) for k in mapped]
        got = jax.vmap(moving(example.call, example.arrays, mapped), in_axes=1)(*stacks)
        assert_close(got, np.stack([example.call(*example.arrays), example.call(*other)]))


@over_routes(lambda name, example: example.wrt and name not in SAME_FORM_AS_ANOTHER)
def test_derivatives_to_second_order(example, route, x64):
    """Forward and reverse over reverse, against differences of the first derivatives."""
    arrays = [a.astype(np.float64) for a in example.arrays]
    at = tuple(arrays[k] for k in example.wrt)
    along = [normal(*a.shape, seed=3, dtype=np.float64) for a in at]
    if BOXES in example.kinds and len(along) > 1:
        along[1][:, 0] = 0

    def loss(values):
        return jnp.sin(moving(example.on(route), arrays, example.wrt)(*values)).sum()

    def slope(values):
        return sum(jax.tree.leaves(jax.tree.map(jnp.vdot, jax.grad(loss)(values), tuple(along))))

    @jax.jit
    def derivatives(values):
        gradient, forward = jax.jvp(jax.grad(loss), (values,), (tuple(along),))
        directional = jax.jvp(loss, (values,), (tuple(along),))[1]
        return gradient, forward, jax.value_and_grad(slope)(values), directional

    _, forward, (first, reverse), directional = derivatives(at)
    up, down = (
        derivatives(tuple(a + h * d for a, d in zip(at, along, strict=True)))[0]
        for h in (1e-7, -1e-7)
    )
    assert_close(directional, first)
    for f, r, u, d in zip(forward, reverse, up, down, strict=True):
        assert_close(f, r)
        assert_close(f, (u - d) / 2e-7, np.float32)


@over_examples(lambda name, example: name in ("deform_conv", "roi_pool max", "conv_transpose"))
def test_per_example_gradients_through_scan_and_checkpoint(example):
    def loss(x, *others):
        call = jax.checkpoint(lambda scale: jnp.sin(example.call(scale * x, *others)).sum())
        return jax.lax.scan(lambda total, s: (total + call(s), None), 0.0, jnp.ones(2))[0]

    x, *others = example.arrays
    stack = np.stack([x, x[::-1]])
    got = jax.jit(jax.vmap(lambda x: jax.grad(loss, example.wrt)(x, *others)))(stack)
    plain = jax.jit(jax.grad(lambda *arrays: 2 * jnp.sin(example.call(*arrays)).sum(), example.wrt))
    for n, k in itertools.product(range(2), range(len(example.wrt))):
        assert_close(got[k][n], plain(stack[n], *others)[k])


@all_routes
def test_hessian_of_a_box(route):
    """At one sample of x = row·column, the mixed derivative is 1 and the others are 0."""
    x = np.multiply.outer(np.arange(6.0), np.arange(6.0)).reshape(1, 6, 6, 1).astype(np.float32)

    def value(centre):
        box = jnp.concatenate([jnp.zeros(1), centre - 1, centre + 1])[None]
        return jdnn.roi_align(x, box, 1, sampling_ratio=1, implementation=route).sum()

    assert_close(jax.hessian(value)(jnp.array([2.3, 3.4])), [[0, 1], [1, 0]])


def test_with_jit_disabled():
    example = EXAMPLES["resample"]
    with jax.disable_jit():
        assert_close(example.call(*example.arrays), example.reference(*example.arrays))
