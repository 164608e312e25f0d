"""Judges each element of a result against the size of its own terms.

A sum's rounding error follows the sum of its terms' magnitudes. Against the array's maximum, one
outlier would excuse every other element. Against the element itself, a sum that cancels would fail.
"""

import jax.numpy as jnp
import numpy as np

from tests.reference import f64

# The error allowed, as a share of an element's terms.
TOLERANCE = {"float64": 1e-11, "float32": 2e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
# A trial can only underestimate an element's terms, so more are run while any element fails.
_TRIALS, _REFERENCE_TRIALS = 300, 10
# Errors that any element may have. float16 has denormals. In the others a denormal weight counts as
# 0, whatever pixel it meets.
_UNDERFLOW = {"float64": 1e-290, "float32": 1e-30, "float16": 2.0**-23, "bfloat16": 1e-30}
# The share of a coordinate by which the few roundings on the way to a position may move it.
_POSITION_ROUNDING = {"float32": 2.0**-19, "float64": 2.0**-48}


def _is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def _tolerance(dtype):
    return TOLERANCE.get(np.dtype(dtype).name, 0)


def _underflow(dtype):
    return _UNDERFLOW.get(np.dtype(dtype).name, 0)


def _finite(array):
    return np.where(np.isfinite(array), array, 0)


def _is_wrong(got, expected, allowed):
    """A NaN or an infinity must be matched exactly."""
    with np.errstate(invalid="ignore"):
        is_near = np.isfinite(got) & np.isfinite(expected) & (abs(got - expected) <= allowed)
    return ~(is_near | (got == expected) | np.isnan(got) & np.isnan(expected))


def assert_within(got, expected, allowed, what="the result"):
    got, expected = f64(got), f64(expected)
    assert got.shape == expected.shape
    allowed = np.broadcast_to(allowed, got.shape)
    if len(wrong := np.argwhere(_is_wrong(got, expected, allowed))):
        lines = [
            f"{at}: {got[at]:.9g}, not {expected[at]:.9g} ± {allowed[at]:.3g}"
            for at in map(tuple, wrong[:5].tolist())
        ]
        raise AssertionError("\n".join([f"{len(wrong)} of {got.size} in {what} are wrong", *lines]))


def typical_size(array):
    """The upper quartile of the magnitudes that are finite and not 0. No outlier moves it."""
    sizes = abs(_finite(f64(array)))
    return np.quantile(sizes[sizes > 0], 0.75, method="higher") if sizes.any() else 0


def assert_close(got, expected, dtype=None, *, terms=None):
    """Each element, to the precision of the type, against the sum of its `terms`' magnitudes.

    Without those, the data must be of one scale: an element's terms are then taken to be as large
    as a typical element, or as itself.
    """
    dtype = dtype or got.dtype
    terms = np.fmax(typical_size(expected) if terms is None else terms, abs(_finite(f64(expected))))
    assert_within(got, expected, _tolerance(dtype) * _finite(terms) + _underflow(dtype))


def assert_close_to_reference(got, reference, arrays, dtype=None):
    """An element's terms are how far a float64 reference moves when each input does, by a share.

    So they include a coordinate times the slope along it, as the position's rounding asks.
    """
    dtype, rng, step = dtype or got.dtype, np.random.default_rng(0), 1e-9
    expected, tolerance = f64(reference(*arrays)), _tolerance(dtype)
    assert got.shape == expected.shape
    terms = abs(_finite(expected))
    largest = terms.max(initial=0)

    def moved(array):
        if not (hasattr(array, "dtype") and _is_float(array)):
            return array
        share = step * min(_tolerance(array.dtype) / tolerance, 1)
        return f64(array) * (1 + share * rng.choice([-1, 1], array.shape))

    for _ in range(_REFERENCE_TRIALS if tolerance else 0):
        if not _is_wrong(f64(got), expected, tolerance * terms + _underflow(dtype)).any():
            return
        with np.errstate(invalid="ignore"):
            change = abs(_finite(reference(*map(moved, arrays)) - expected)) / step
        # An input on a cut-off makes the reference jump, which must excuse nothing.
        terms = np.maximum(terms, np.minimum(change, largest))
    assert_close(got, expected, dtype, terms=terms)


def assert_same_up_to_rounding(got, expected, dtypes, oracle, arrays, *, values, nudges, slack=()):
    """Holds a list of results, such as a value and its gradients, to those of `oracle(*arrays)`.

    The results are sums of products of the arrays numbered in `values`. With other signs in those,
    nothing cancels as it did, and the oracle shows how large each element's terms are.

    Rounding also moves a sample, perhaps over a cut-off or past a rival for a maximum. So `nudges`
    gives, by an array's number, the scale at which each of its entries is rounded. An element may
    differ by as much as the oracle's does under such rounding, and one that is near no tie gains
    next to nothing from that. `slack` is a further error that each result is allowed.
    """
    rng, got, expected = np.random.default_rng(0), list(map(f64, got)), list(map(f64, expected))
    terms, drifts = [abs(_finite(array)) for array in expected], [0] * len(got)
    unmoved, slack = None, slack or [0] * len(got)

    def with_other_signs(k, array, trial):
        if k not in values:
            return array
        if not _is_float(array):
            return array * rng.integers(0, 2, array.shape, array.dtype)
        # A maximum stays where it is only if x, which is first, keeps its signs.
        if k == 0 and trial % 4 == 3:
            return array
        signs = rng.choice([-1, 1], array.shape) if trial else 1
        return (signs * abs(_finite(f64(array)))).astype(array.dtype)

    def nudged(k, array):
        if k not in nudges:
            return array
        share = _POSITION_ROUNDING.get(array.dtype.name, 0) * rng.uniform(-1, 1, array.shape)
        share /= 2 ** rng.integers(6)  # A tie may tip only in the very last bit.
        return (f64(array) + share * _finite(nudges[k])).astype(array.dtype)

    def allowances():
        each = zip(dtypes, terms, map(np.add, drifts, slack), strict=True)
        return [_tolerance(kind) * size + _underflow(kind) + more for kind, size, more in each]

    for trial in range(_TRIALS):
        if not any(wrong.any() for wrong in map(_is_wrong, got, expected, allowances())):
            return
        sums = oracle(*(with_other_signs(k, array, trial) for k, array in enumerate(arrays)))
        terms = [np.fmax(size, abs(_finite(f64(s)))) for size, s in zip(terms, sums, strict=True)]
        if nudges:
            unmoved = unmoved or [_finite(f64(result)) for result in oracle(*arrays)]
            moved = oracle(*(nudged(k, array) for k, array in enumerate(arrays)))
            changes = (abs(_finite(f64(a) - b)) for a, b in zip(moved, unmoved, strict=True))
            drifts = list(map(np.maximum, drifts, changes))
    for k, compared in enumerate(zip(got, expected, allowances(), strict=True)):
        assert_within(*compared, f"result {k}")


def roles(name, options, arrays):
    """The `values` and `nudges` of an operator's arrays, which a cotangent may follow."""
    if name == "box_iou":
        return _rotated_iou_roles(*arrays)
    has_places = name != "correlation" and name not in (
        "conv",
        "conv_transpose",
        "resample",
        "max_pool",
        "avg_pool",
    )
    values, nudges = [k for k in range(len(arrays)) if not (k == 1 and has_places)], {}
    if name in ("deform_conv", "grid_sample", "deform_attention"):
        # Nothing rounds on the way from a multiple of 1/8 to its position.
        places = _finite(f64(arrays[1]))
        nudges[1] = (1 + abs(places)) * (places % 0.125 != 0)
    elif name.endswith("roi_align") or (name == "roi_pool" and options.get("method") == "bilinear"):
        nudges[1] = 1 + abs(f64(arrays[1]))
        nudges[1][:, 0] = 0  # A box's image index is whole.
    if options.get("reduce") == "max":
        nudges[0] = abs(f64(arrays[0]))
    return {"values": values, "nudges": nudges}


def _rotated_iou_roles(a, b, cotangent):
    """An area is a sum over sides, whose terms are as large as the union however little overlaps.

    So are those of a slope, for each unit that a box's shorter side spans.
    """
    tolerance = _tolerance(np.promote_types(a.dtype, np.float32)) / 10
    slack, nudges = [tolerance], {}
    for k, boxes in enumerate(_finite(f64(each)) for each in (a, b)):
        shorter = boxes[..., 2:4].min(-1, keepdims=True)
        spans = np.where(np.arange(5) < 4, 1 / np.where(shorter > 0, shorter, np.inf), np.pi / 180)
        slack.append(tolerance * spans * abs(f64(cotangent)).sum(-1 - k)[..., None])
        nudges[k] = 1 + abs(boxes)
    return {"values": [2], "nudges": nudges, "slack": slack}


def winograd_slack(oracle, arrays, channels_first=False):
    """What docs/rules.md allows Winograd's schedule, for x, filters, any others and a cotangent.

    A pixel counts as its largest channel. All of a filter's magnitude is put in each tap in turn,
    and the largest result is then the peak of a window times the filter's sum.
    """
    x, weight, *others, cotangent = arrays
    tap_axes = (2, 3) if channels_first else (0, 1)

    def peaks(maps):
        axes = (1, 4)[: maps.ndim - 3] if channels_first else 3  # A fifth axis is a block.
        largest = abs(_finite(f64(maps))).max(axes, keepdims=True)
        return np.broadcast_to(largest, maps.shape).astype(maps.dtype)

    def in_one_tap(tap):
        filters = np.zeros_like(weight)
        np.moveaxis(filters, tap_axes, (0, 1))[tap] = abs(f64(weight)).sum(tap_axes)
        return filters

    taps = np.ndindex(*np.take(weight.shape, tap_axes))
    results = [oracle(peaks(x), in_one_tap(tap), *others, peaks(cotangent)) for tap in taps]
    by_result = zip(*results, strict=True)
    return [1e-5 * abs(_finite(np.stack(list(map(f64, same))))).max(0) for same in by_result]
