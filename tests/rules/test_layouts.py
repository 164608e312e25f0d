"""Every operator with a layout takes channels-first and blocked arrays."""

import numpy as np
import pytest

import jdnn
from tests.examples import FILTERS, MAP, channels_first, over_examples
from tests.support import assert_close

with_layout = over_examples(lambda name, example: example.has_layout)


@with_layout
@pytest.mark.slow
def test_channels_first_and_blocked(example):
    expected = channels_first(example.reference(*example.arrays), MAP)
    arrays = list(map(channels_first, example.arrays, example.kinds))
    assert_close(example.call(*arrays, layout="channels_first"), expected)

    tag = "nCdhw8c" if expected.ndim == 5 else "nChw8c"
    arrays[0] = jdnn.to_blocked(example.arrays[0], tag)
    y = example.call(*arrays)
    assert (y.tag, y.shape) == (tag, expected.shape)
    wanted = jdnn.to_blocked(expected.astype(y.dtype), tag, layout="channels_first").data
    assert_close(y.data, wanted)
    assert not np.asarray(y.data)[:, -1, ..., y.channels % 8 or 8 :].any()


@over_examples(lambda name, example: FILTERS in example.kinds or name == "binarize")
def test_the_other_layout_is_suggested(example):
    arrays = list(map(channels_first, example.arrays, example.kinds))
    hint = 'would fit layout="channels_first"' if FILTERS in example.kinds else "threshold has"
    with pytest.raises(ValueError, match=hint):
        example.call(*arrays)
