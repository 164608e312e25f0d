from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests import reference
from tests.ops.instance_support import every_machine
from tests.reference import crowd
from tests.support import assert_close, assert_gradients_match, both_routes, normal, step

SIZE = 23, 70
MASKS, BOXES = normal(6, 5, 5), crowd(6, extent=15)


@every_machine
@pytest.mark.parametrize(
    ("side", "padding"),
    [(19, 1), *(pytest.param(*c, marks=pytest.mark.exhaustive) for c in [(1, 0), (5, 3)])],
)
def test_boxes_of_every_kind_against_the_reference(route, side, padding):
    """Smaller than the mask and larger than the image, inverted, outside and huge."""
    options = {"size": SIZE, "padding": padding}
    expected = partial(reference.paste_masks, **options)

    @jax.jit
    def run(masks, boxes, cotangent):
        paste = partial(jdnn.paste_masks, boxes=boxes, implementation=route, **options)
        y, pull_back = jax.vjp(paste, masks)
        return y, pull_back(cotangent)

    for seed in range(12):
        rng = np.random.default_rng(seed)
        centre = rng.uniform(-0.2, 1.2, (8, 2)) * SIZE[::-1]
        reach = rng.choice([-3, 0, 0.4, 3, 9, 30, 1e3, 1e30], (8, 1)) * rng.uniform(0.2, 1, (8, 4))
        boxes = np.float32(np.tile(centre, 2) + reach * [-1, -1, 1, 1])
        arrays, cotangent = [normal(8, side, side, seed=seed), boxes], normal(8, *SIZE, seed=seed)
        y, gradients = run(*arrays, cotangent)
        assert_close(y, expected(*arrays))
        assert_gradients_match(gradients, cotangent, expected, arrays, [0])


@every_machine
def test_hostile_values_stay_in_their_own_image(route):
    masks, boxes = MASKS.copy(), BOXES.copy()
    boxes[0, 0], boxes[1, 3], boxes[2], masks[3] = np.nan, np.inf, [-3e38, 0, 3e38, 5], np.nan
    paste = partial(jdnn.paste_masks, size=SIZE, padding=0, implementation=route)
    y, _, (mask_gradient, box_gradient) = step(paste, [masks, boxes], (0, 1))
    assert np.isnan(y[:3]).all()
    covered = reference.paste_masks(np.ones_like(MASKS), BOXES, SIZE, padding=0)[3] > 0
    np.testing.assert_array_equal(y[3], np.where(covered, np.nan, 0))
    assert_close(y[4:], reference.paste_masks(masks[4:], boxes[4:], SIZE, padding=0))
    assert np.isfinite(mask_gradient).all()
    assert not mask_gradient[:3].any()
    assert not box_gradient.any()


@both_routes
def test_empty_results(route):
    assert jdnn.paste_masks(MASKS[:0], [], SIZE, implementation=route).shape == (0, *SIZE)
    assert jdnn.paste_masks(MASKS, BOXES, (0, 3), implementation=route).shape == (6, 0, 3)


def test_booleans_and_arguments_as_users_write_them():
    y = jdnn.paste_masks(MASKS > 0, BOXES.tolist(), np.array(SIZE), padding=np.int64(2))
    assert y.dtype == np.float32
    assert_close(y, reference.paste_masks(MASKS > 0, BOXES, SIZE, padding=2))


def test_coarse_boxes_warn():
    with pytest.warns(UserWarning, match="boxes has type bfloat16"):
        jax.eval_shape(partial(jdnn.paste_masks, size=800), MASKS, BOXES.astype(jnp.bfloat16))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"masks": MASKS[:, None]}, ValueError, r"pass masks\[:, 0\]"),
        ({"masks": MASKS[:, 1:]}, ValueError, "R, M, M"),
        ({"masks": MASKS[:, :0, :0]}, ValueError, "masks.*at least a pixel"),
        ({"boxes": BOXES[1:]}, ValueError, "one per mask"),
        ({"size": (3, 4, 5)}, ValueError, "size is"),
        ({"size": (1, 2**23)}, ValueError, "size.*limit"),
        ({"padding": -1}, ValueError, "padding.*at least 0"),
        ({"padding": 0.5}, TypeError, "padding.*integer"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        jdnn.paste_masks(**{"masks": MASKS, "boxes": BOXES, "size": SIZE} | change)
