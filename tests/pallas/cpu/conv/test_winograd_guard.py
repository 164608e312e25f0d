"""A convolution's errors follow each element's own terms, whatever else shares a Winograd tile."""

import functools
from unittest import mock

import jax
import numpy as np
import pytest

import jdnn
from jdnn.pallas.cpu.device import Cpu
from tests import reference
from tests.pallas.cpu.conv.support import exact_step, forcing, in_layout
from tests.support import CPU_MACHINES, HOST, GuardedCpu, both_routes, cpu_only, normal

pytestmark = cpu_only

MAPS, FILTERS = (1, 32, 32, 64), (3, 3, 64, 64)
ONES = np.ones(MAPS, np.float32), np.ones(FILTERS, np.float32), np.ones(MAPS, np.float32)
# The operator, the shapes of x and the weights, and the options. A plain 4x4's gradient of x is a
# transposed one.
FORMS = {
    "3x3": (jdnn.conv, (2, 13, 38, 24), (3, 3, 12, 40), {"padding": 1, "groups": 2}),
    "3x3-stride-2": (jdnn.conv, (2, 31, 40, 20), (3, 3, 20, 24), {"padding": 1, "stride": 2}),
    "4x4-transposed": (
        jdnn.conv_transpose,
        (2, 15, 19, 80),
        (4, 4, 20, 80),
        {"padding": (1, 2), "stride": 2},
    ),
    "6x6-stride-2": (jdnn.conv, (2, 21, 26, 8), (6, 6, 8, 12), {"padding": 2, "stride": 2}),
}


@functools.cache
def stepper(operator, route, layout="channels_last", **options):
    """From x, weights, a cotangent and a bias to the result and the first two's gradients."""

    @jax.jit
    def step(x, weight, cotangent, bias):
        call = functools.partial(in_layout(operator, layout), implementation=route, **options)
        y, pull_back = jax.vjp(lambda x, weight: call(x, weight, bias), x, weight)
        return y, *pull_back(cotangent)

    def run(x, weight, cotangent, bias=None):
        bias = np.zeros(cotangent.shape[-1], np.float32) if bias is None else bias
        return [np.asarray(array) for array in step(x, weight, cotangent, bias)]

    return run


def plain_step(route):
    return stepper(jdnn.conv, route, padding=1)


def error_bounds(operator, x, weight, cotangent, *, groups=1, **steps):
    """The rule of docs/rules.md, for each element of the result and of both gradients."""
    x, cotangent = (abs(a).reshape(*a.shape[:-1], groups, -1).max(-1) for a in (x, cotangent))
    kernel, (rows, columns) = weight.shape[:2], weight.shape[2:]
    taps = np.eye(np.prod(kernel)).reshape(-1, *kernel, 1, 1).repeat(groups, -1)
    by_tap = [exact_step(operator, x, tap, cotangent, groups=groups, **steps) for tap in taps]
    y, dx, terms = (np.max(arrays, 0) for arrays in zip(*by_tap, strict=True))
    sums = abs(np.float64(weight)).sum((0, 1)).reshape(rows, groups, -1)
    filters = sums.sum(0), sums.sum(2).T
    of_y, of_x = filters if operator is jdnn.conv else filters[::-1]
    maps = [(a[..., None] * b).reshape(*a.shape[:-1], -1) for a, b in ((y, of_y), (dx, of_x))]
    return [1e-5 * size for size in (*maps, terms.repeat(columns // groups, -1))]


def assert_keeps_the_rule(step, operator, *arrays, **options):
    expected, bounds = (f(operator, *arrays, **options) for f in (exact_step, error_bounds))
    for name, *each in zip(("y", "dx", "dw"), step(*arrays), expected, bounds, strict=True):
        got, wanted, bound = each
        assert not (count := np.sum(~(abs(got - wanted) <= bound))), f"{count} of {name} are off"


def uneven_maps(shape, seed):
    """Maps whose pixels differ in size, by name."""
    random, data = np.random.default_rng(seed), normal(*shape, seed=seed)
    pixels, columns = (*shape[:-1], 1), np.arange(shape[2])[:, None]
    # Every ratio up to 64 between neighbours, so some are just under the guard's limit.
    steps = np.where(random.random(pixels) < 0.1, 2 ** random.uniform(0, 6, pixels), 1)
    maps = {
        "letterboxed": data * (columns < 0.6 * shape[2]),
        "3% set": data * (random.random(pixels) < 0.03),
        "half set": data * (random.random(pixels) < 0.5),
        "outliers": data * np.where(random.random(shape) < 0.01 / shape[-1], 1e9, 1),
        "heavy tails": data * np.exp(3 * random.standard_normal(pixels)),
        "large mean": (1000 + data) * steps,
        "one channel": data * steps * (np.arange(shape[-1]) == 0),
        "zeros": 0 * data,
    }
    return {name: np.float32(array) for name, array in maps.items()}


def check_uneven_maps(route, operator, x_shape, weight_shape, options, layout="channels_last"):
    step, weight = stepper(operator, route, layout, **options), normal(*weight_shape)
    shape = jax.eval_shape(functools.partial(operator, **options), normal(*x_shape), weight).shape
    xs, cotangents = uneven_maps(x_shape, seed=1), uneven_maps(shape, seed=2)
    # Filters with one sign magnify a large mean, and those with one channel have small sums.
    narrow = weight * np.float32(np.arange(weight_shape[2])[:, None] == 0)
    weights = {"large mean": abs(weight), "one channel": narrow}
    for name, x in xs.items():
        for cotangent in cotangents[name], normal(*shape):
            arrays = x, weights.get(name, weight), cotangent
            assert_keeps_the_rule(step, operator, *arrays, **options)


def test_these_layers_take_winograd_by_default():
    for maps in MAPS, (2, 56, 56, 64):
        layer = functools.partial(jdnn.conv, padding=1)
        step = jax.jit(lambda x, w, layer=layer: jax.vjp(layer, x, w)[1](layer(x, w)))
        assert "conv_direct" not in (text := step.lower(normal(*maps), ONES[1]).as_text())
        assert "jdnn_winograd_dfilters" in text


@both_routes
def test_an_outlier_leaves_the_outputs_that_do_not_read_it(route):
    x = ONES[0].copy()
    x[0, 5, 5, 0] = -1e9
    y, dx, _ = plain_step(route)(x, ONES[1], x)
    np.testing.assert_allclose([y[0, 7, 4:8], dx[0, 7, 4:8]], 576, rtol=1e-5)
    assert_keeps_the_rule(plain_step(route), jdnn.conv, x, ONES[1], x, padding=1)


@both_routes
def test_a_window_of_zeros_gives_exactly_the_bias(route):
    x, bias = ONES[0].copy(), normal(64)
    x[0, :, 6:] = 0
    y, dx, _ = plain_step(route)(x, ONES[1], x, bias)
    assert (y[0, :, 7:] == bias).all()
    assert (dx[0, :, 7:] == 0).all()


@both_routes
def test_relu_passes_no_gradient_in_a_letterbox(route):
    x, cotangent = normal(2, 56, 56, 64).copy(), normal(2, 56, 56, 64, seed=1)
    x[:, :, 38:] = 0
    weights = [normal(*FILTERS, seed=k) / 16 for k in range(3)]

    def network(biases):
        maps = [x]
        for weight, bias in zip(weights, biases, strict=True):
            y = jdnn.conv(maps[-1], weight, bias, padding=1, implementation=route)
            maps.append(jax.nn.relu(y))
        return (maps[-1] * cotangent).sum(), maps[1:]

    gradients, maps = jax.jit(jax.grad(network, has_aux=True))(np.zeros((3, 64), np.float32))
    y, gates = x, []
    for weight, got in zip(weights, maps, strict=True):
        y = reference.conv(np.maximum(y, 0) if gates else y, weight, padding=1)
        # A sum that is 0 but for rounding may fall on either side of relu's kink.
        gates.append(np.where((y != 0) & (abs(y) < 1e-5), np.asarray(got) > 0, y > 0))
    dy = np.float64(cotangent)
    for weight, gate, got in zip(weights[::-1], gates[::-1], gradients[::-1], strict=True):
        dy = dy * gate
        sizes = np.sqrt((dy**2).sum((0, 1, 2)))
        assert (abs(np.asarray(got) - dy.sum((0, 1, 2))) <= 1e-5 * sizes).all()
        dy = reference.conv_transpose(dy, weight, padding=1)


@both_routes
@pytest.mark.parametrize("size", [30, 1e12, 1e30])
@pytest.mark.parametrize("holder", [0, 1], ids=["pixel", "cotangent"])
def test_what_meets_only_zeros_adds_nothing_to_the_filters_gradient(route, holder, size):
    maps, weight = [normal(*MAPS, seed=k) for k in range(2)], normal(*FILTERS)
    maps[1 - holder][0, 7:10, 11:14] = 0
    *_, before = plain_step(route)(maps[0], weight, maps[1])
    maps[holder][0, 8, 12] = size
    *_, after = plain_step(route)(maps[0], weight, maps[1])
    np.testing.assert_array_equal(after, before)
    *_, expected = exact_step(jdnn.conv, maps[0], weight, maps[1], padding=1)
    np.testing.assert_allclose(after, expected, rtol=0, atol=1e-3)


@both_routes
def test_a_causal_filter_sees_no_later_pixel(route):
    x, weight, cut = normal(*MAPS), normal(*FILTERS), 13 * 32 + 14
    weight[1, 1:] = weight[2] = 0
    is_later = (np.arange(32 * 32) >= cut).reshape(32, 32, 1)
    other = normal(*MAPS, seed=1)
    y, dx, _ = plain_step(route)(x, weight, x)
    changed = np.where(is_later, other, x), weight, np.where(is_later, x, other)
    new_y, new_dx, _ = plain_step(route)(*changed)
    np.testing.assert_array_equal(new_y.reshape(-1, 64)[: cut + 1], y.reshape(-1, 64)[: cut + 1])
    np.testing.assert_array_equal(new_dx.reshape(-1, 64)[cut:], dx.reshape(-1, 64)[cut:])
    assert_keeps_the_rule(plain_step(route), jdnn.conv, *changed, padding=1)


@both_routes
@pytest.mark.parametrize("ratio", [1.5, 2, 3, 4, 6, 8, 12, 16, 30])
def test_equal_channels_whose_rounding_errors_add_up(route, ratio):
    random = np.random.default_rng(0)
    is_loud = random.random((1, 32, 32, 1)) < np.linspace(0.02, 0.5, 32)[:, None]
    x = ONES[0] * np.float32(np.where(is_loud, ratio, 1) * random.uniform(0.9, 1, is_loud.shape))
    assert_keeps_the_rule(plain_step(route), jdnn.conv, x, 0.1 * ONES[1], x, padding=1)


def test_large_values_overflow_no_sooner_than_in_direct_sums():
    x, weight = 1e37 * np.sign(normal(*MAPS)), 1e-3 * normal(*FILTERS)
    assert_keeps_the_rule(plain_step(None), jdnn.conv, x, weight, 1e-5 * normal(*MAPS), padding=1)


def check_a_masked_tap_reads_nothing(route, operator, x_shape, weight_shape, options):
    step = stepper(operator, route, "channels_last", **options)
    x, weight = normal(*x_shape), normal(*weight_shape)
    weight[-1, -1] = 0
    cotangent = normal(*jax.eval_shape(functools.partial(operator, **options), x, weight).shape)
    change = np.zeros_like(x)
    change[0, 7:9, 9:11] = 1
    reached, *_ = exact_step(operator, change, abs(weight), cotangent, **options)
    before, after = (step(pixels, weight, cotangent)[0] for pixels in (x, x + change))
    np.testing.assert_array_equal(after[reached == 0], before[reached == 0])
    assert_keeps_the_rule(step, operator, x, weight, cotangent, **options)


@both_routes
@pytest.mark.parametrize("form", FORMS)
def test_uneven_maps_and_masked_taps(form, route):
    """The two share their kernels, whose compilation takes most of the time."""
    route = route or forcing("winograd")
    check_uneven_maps(route, *FORMS[form])
    check_a_masked_tap_reads_nothing(route, *FORMS[form])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "layout"),
    [("interpreter", "channels_last"), ("sse4.2", "nChw8c"), ("avx2", "channels_first")],
)
def test_uneven_maps_on_other_machines(machine, layout):
    route = forcing("winograd", CPU_MACHINES[machine])
    check_uneven_maps(route, jdnn.conv, (1, 9, 14, 5), (3, 3, 5, 6), {"padding": 1}, layout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "weight_shape", "stride", "outputs"),
    [(jdnn.conv, (3, 3, 120, 192), 1, 192), (jdnn.conv_transpose, (4, 4, 122, 120), 2, 122)],
    ids=["3x3", "4x4-transposed"],
)
def test_threads_change_no_bit_of_what_is_repaired(operator, weight_shape, stride, outputs):
    """With many threads each step has a kernel, and two grid points share the gradient's inputs."""
    x, weight = uneven_maps((2, 14, 14, 120), 1), normal(*weight_shape)
    cotangents = uneven_maps((2, 14 * stride, 14 * stride, outputs), 2)
    spoilt, masked = weight.copy(), weight.copy()
    spoilt[0, 0, 0, 0] = np.inf  # In one channel tile, whose repair must not reach the next.
    masked[-1, -1] = 0
    routes = forcing("winograd", Cpu(HOST, 1)), forcing("winograd", GuardedCpu(HOST, 64))
    one, many = (stepper(operator, route, stride=stride, padding=1) for route in routes)
    real = GuardedCpu.compile
    with mock.patch.object(GuardedCpu, "compile", autospec=True, side_effect=real) as spy:
        for name in x:
            filters = {"half set": spoilt, "letterboxed": masked}.get(name, weight)
            arrays = x[name], filters, cotangents[name]
            for got, expected in zip(many(*arrays), one(*arrays), strict=True):
                np.testing.assert_array_equal(got, expected)
    grids = {name: grid for (*_, grid, name), _ in spy.call_args_list}
    assert "winograd_products" in grids
    assert grids["winograd_dfilters"][-1] == 2
