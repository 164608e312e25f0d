"""Bad input is refused while tracing, by a message that names the argument and the cause."""

from functools import partial

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post_ops


def of(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


X, BYTES = of(1, 5, 5, 4), partial(of, dtype=np.uint8)
GOOD = {
    "deform_conv": {"x": X, "offset": of(1, 3, 3, 18), "weight": of(3, 3, 4, 6)},
    "roi_align": {"x": X, "rois": of(2, 5), "output_size": 2},
    "roi_pool": {"x": X, "rois": of(2, 5), "output_size": 2},
    "conv": {"x": X, "weight": of(3, 3, 4, 6)},
    "conv_transpose": {"x": X, "weight": of(3, 3, 6, 4)},
    "resample": {"x": X, "size": 3},
    "grid_sample": {"x": X, "grid": of(1, 2, 2, 2)},
    "deform_attention": {
        "value": of(1, 6, 2, 4),
        "spatial_shapes": [(2, 3)],
        "locations": of(1, 5, 2, 1, 3, 2),
        "weights": of(1, 5, 2, 1, 3),
    },
    "bias_add": {"x": X, "bias": of(4)},
    "binarize": {"x": X},
    "unpack_bits": {"bits": BYTES(3, 2), "count": 9},
    "sign_ste": {"x": X},
    "binary_conv": {"x_bits": BYTES(1, 5, 5, 2), "weight_bits": BYTES(3, 3, 2, 4), "channels": 12},
    "to_blocked": {"x": X, "tag": "nChw8c"},
    "from_blocked": {"blocked": jdnn.to_blocked(X, "nChw8c")},
    "Blocked": {"data": of(200), "tag": "nChw8c", "shape": (1, 4, 5, 5)},
}
WEIGHTS = jdnn.to_blocked(of(3, 3, 4, 6), "OIhw8i8o")
BAD = [
    ("deform_conv", {"x": of(5, 4)}, r"x has shape \(5, 4\), but must have 3 or 4 or 5 axes"),
    ("deform_conv", {"x": "image"}, "x is a str, but must be an array"),
    ("deform_conv", {"x": None}, "x is a NoneType"),
    ("deform_conv", {"x": X.astype(np.complex64)}, "x has type complex64"),
    ("deform_conv", {"x": WEIGHTS}, "x has the tag 'OIhw8i8o', but must have one for activations"),
    ("deform_conv", {"x": GOOD["from_blocked"]["blocked"]}, "must be channels-first"),
    ("deform_conv", {"weight": of(3, 3, 3, 6)}, "weight has shape .* x's 4 channels"),
    ("deform_conv", {"weight": of(3, 3, 1, 6)}, "weight has shape .* its own outputs"),
    ("deform_conv", {"weight": of(0, 3, 4, 6)}, "weight .* at least one tap"),
    ("deform_conv", {"offset": of(1, 5, 5, 18)}, r"offset has shape .* output's size \(3, 3\)"),
    ("deform_conv", {"offset": of(1, 3, 3, 54)}, "offset .* DG divides"),
    ("deform_conv", {"mask": of(1, 3, 3, 18)}, "mask has shape .* 9 channels"),
    ("deform_conv", {"bias": of(4)}, r"bias has shape \(4,\), but must be \(6,\)"),
    ("deform_conv", {"stride": 0}, "stride has the value 0, but must be at least 1"),
    ("deform_conv", {"stride": 1.5}, "stride has the value 1.5, but must be an integer"),
    ("deform_conv", {"stride": (1, 1, 1)}, "stride is .* each of 2 axes"),
    ("deform_conv", {"stride": {1: 1}}, "stride is a dict"),
    ("deform_conv", {"dilation": 3}, r"weight spans \(7, 7\)"),
    ("deform_conv", {"padding": "full"}, "padding is 'full', but must be one of"),
    ("deform_conv", {"padding": [(1, 2, 3), 0]}, "padding has the entry"),
    ("deform_conv", {"padding": -1}, "padding has the value -1"),
    ("deform_conv", {"border": "edge"}, "border is 'edge'"),
    ("deform_conv", {"precision": "best"}, "precision is 'best'"),
    ("deform_conv", {"layout": "NCHW"}, "layout is 'NCHW'"),
    ("deform_conv", {"implementation": "cuda"}, "implementation is 'cuda'"),
    ("roi_align", {"rois": of(2, 4)}, r"rois has shape \(2, 4\), but must be \[R, 5\]"),
    ("roi_align", {"rois": [of(2, 4), of(3, 4)]}, "rois lists the boxes of 2 images, but x has 1"),
    ("roi_align", {"rois": [of(2, 5)]}, r"rois\[0\] has shape \(2, 5\), but must be \[K, 4\]"),
    ("roi_align", {"rois": [[0, 0, 0, 1, 1], [0, 1]]}, "rois is a list"),
    ("roi_align", {"x": X[0]}, "x seems to lack its batch axis"),
    ("roi_pool", {"boxes": of(2, 5)}, "roi_pool has no argument 'boxes'; did you mean rois="),
    ("roi_align", {"x": of(1, 0, 5, 4)}, "x has spatial size"),
    ("roi_align", {"output_size": 0}, "output_size has the value 0"),
    ("roi_align", {"spatial_scale": [1, 2]}, "spatial_scale has shape"),
    ("roi_align", {"sampling_ratio": 2.0}, "sampling_ratio has the value 2.0"),
    ("roi_align", {"aligned": "yes"}, "aligned is 'yes'"),
    ("roi_align", {"reduce": "avg"}, "reduce is 'avg'"),
    ("roi_pool", {"method": "mean"}, "method is 'mean'"),
    ("roi_pool", {"bin_edges": "float"}, "bin_edges is 'float'"),
    ("conv", {"weight": of(3, 3, 6, 4)}, "weight has shape .* x's 4 channels"),
    ("conv", {"weight": of(3, 3, 2, 5), "groups": 2}, "in 2 equal group"),
    ("conv", {"weight": of(3, 0, 4, 6)}, "weight has shape .* at least one tap"),
    ("conv", {"dilation": 3}, "weight spans .* must fit in x"),
    ("conv", {"padding": "full"}, "padding is 'full'"),
    ("conv", {"bias": of(4)}, "bias has shape"),
    ("conv", {"x": of(1, 4, 5, 5), "weight": of(6, 4, 3, 3)}, 'would fit layout="channels_first"'),
    ("conv_transpose", {"weight": of(3, 3, 4, 6)}, "weight has shape .* x's 4 channels"),
    ("conv_transpose", {"weight": of(3, 6, 4)}, "weight has shape .* 2 spatial axes"),
    ("conv_transpose", {"groups": 3}, "in 3 equal group"),
    ("conv_transpose", {"output_padding": 1}, "output_padding is 1, but must be less"),
    ("conv_transpose", {"output_padding": 1, "stride": 2, "padding": "SAME"}, "must be 0 with"),
    ("conv_transpose", {"padding": 4}, "padding is 4, but must leave"),
    ("conv_transpose", {"dtype": "text"}, "dtype is 'text'"),
    ("conv_transpose", {"post_ops": ["relu"]}, "post_ops is"),
    ("conv_transpose", {"post_ops": [post_ops.prelu(of(7))]}, "weight of the post-op 'prelu'"),
    ("conv_transpose", {"post_ops": [post_ops.sum(of(7, 6))]}, "old of the post-op 'sum'"),
    ("resample", {"size": None}, "size and scale are both None"),
    ("resample", {"size": (1, 3, 3, 4)}, "size is .* each of 2 axes"),
    ("resample", {"size": None, "scale": 0.1}, "scale is 0.1, but must leave a pixel"),
    ("resample", {"scale": float("nan")}, "scale has the value nan"),
    ("resample", {"scale": -1}, "scale is -1"),
    ("resample", {"method": "lanczos"}, "method is 'lanczos'"),
    ("resample", {"mode": "nearest"}, "resample has no argument 'mode'; did you mean method="),
    ("resample", {"antialiasing": True}, "did you mean antialias="),
    ("resample", {"colour": 1}, "resample has no argument 'colour'; its options are scale="),
    ("resample", {"x": of(6, 6, 8), "size": (12, 12)}, "x seems to lack its batch axis"),
    ("grid_sample", {"x": X[0], "grid": of(2, 2, 2)}, "x and grid seem to lack their batch axis"),
    ("grid_sample", {"grid": of(2, 2, 2)}, "grid seems to lack its batch axis"),
    ("grid_sample", {"dtype": bool}, "dtype is"),
    ("conv_transpose", {"x": X[0]}, "x seems to lack its batch axis"),
    ("resample", {"method": "nearest", "antialias": True}, "antialias is True"),
    ("resample", {"coordinates": "tf_crop_and_resize"}, "coordinates is"),
    ("resample", {"method": 2}, "method is 2, .* Pillow and OpenCV number them differently"),
    ("resample", {"method": "NEAREST", "antialias": True}, "antialias is True"),
    ("resample", {"x": X.astype(object)}, "x has type object"),
    ("resample", {"x": of(12, 16, 3)}, r"x\[None\] for a picture, or size=\(3,\) for signals"),
    ("resample", {"x": of(12, 16, 4), "size": None, "scale": 2}, r"or scale=\(2,\) for signals"),
    ("resample", {"x": BYTES(12, 16, 1)}, "could be one picture"),
    ("resample", {"x": of(3, 12, 16), "layout": "channels_first"}, "could be one picture"),
    ("resample", {"x": X > 0}, "x has type bool"),
    ("resample", {"size": 2**30}, "jdnn's limit is"),
    ("grid_sample", {"grid": of(1, 2, 2, 3)}, "grid has shape .* 2 last"),
    ("grid_sample", {"x": of(1, 2, 2, 2, 1), "method": "cubic"}, "when x is 3-D"),
    ("grid_sample", {"padding_mode": "wrap"}, "padding_mode is 'wrap'"),
    ("deform_attention", {"spatial_shapes": [(2, 2)]}, r"value has shape .* \[N, 4, heads, D\]"),
    ("deform_attention", {"spatial_shapes": (2, 3)}, "spatial_shapes is"),
    ("deform_attention", {"locations": of(1, 5, 2, 2, 3, 2)}, "locations has shape"),
    ("deform_attention", {"weights": of(1, 5, 2, 3)}, "weights has shape"),
    ("bias_add", {"bias": of(5)}, 'would fit layout="channels_first"'),
    ("bias_add", {"bias": 1.0}, r"bias has shape \(\)"),
    ("binarize", {"threshold": of(5)}, "threshold has shape"),
    ("binarize", {"invert": of(4)}, "invert has type float32"),
    ("binarize", {"axis": 4}, "axis is 4"),
    ("sign_ste", {"threshold": of(2, 2)}, "threshold has shape"),
    ("unpack_bits", {"count": 17}, "must have 3 bytes for 17 channels"),
    ("unpack_bits", {"bits": of(3, 2)}, "bits has type float32"),
    ("binary_conv", {"channels": 8}, "x_bits has shape .* 1 bytes for 8 channels"),
    ("binary_conv", {"groups": 5}, "groups is 5, but must divide"),
    ("binary_conv", {"groups": 2}, "weight_bits has shape .* for 6 channels"),
    ("binary_conv", {"pad_value": 0.5}, "pad_value is 0.5"),
    ("to_blocked", {"tag": "nChw"}, "a block size for each capital"),
    ("to_blocked", {"tag": "nchw8c"}, "a block size for each capital"),
    ("to_blocked", {"tag": "nChw0c"}, "number-letter pairs"),
    ("to_blocked", {"tag": "nChh8c"}, "once each"),
    ("to_blocked", {"tag": 8}, "tag is 8"),
    ("to_blocked", {"tag": "nCdhw8c"}, "x has shape .* 'ndhwc'"),
    ("from_blocked", {"blocked": X}, "blocked is a ndarray"),
    ("Blocked", {"data": of(100)}, r"data has shape \(100,\), .* \(1, 1, 5, 5, 8\)"),
    ("Blocked", {"data": of(1, 5, 5, 8)}, "data has shape"),
    ("Blocked", {"shape": 4}, "shape is 4"),
]


@pytest.mark.parametrize("name", GOOD)
def test_the_good_arguments_are_accepted(name):
    assert jax.tree.leaves(jax.eval_shape(lambda: getattr(jdnn, name)(**GOOD[name])))


@pytest.mark.parametrize(("name", "change", "message"), BAD, ids=[f"{n}-{m}" for n, _, m in BAD])
def test_bad_arguments(name, change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(lambda: getattr(jdnn, name)(**GOOD[name] | change))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: post_ops.eltwise("gelu"), "name is 'gelu'"),
        (lambda: post_ops.eltwise("tanh", alpha=2), "alpha is 2, but must be omitted"),
        (lambda: post_ops.eltwise("clip", 2, 1), "must not exceed beta"),
        (lambda: post_ops.eltwise("soft_relu", 0), "divides by it"),
        (lambda: post_ops.binary("pow", 1), "name is 'pow'"),
        (lambda: post_ops.binary("select", 1), "where must be given"),
        (lambda: post_ops.prelu(None), "weight is a NoneType"),
        (lambda: jdnn.roi_align(X, of(2, 5), 7, 0.5), "roi_align takes 3 .* name: spatial_scale="),
        (lambda: jdnn.grid_sample(X), "grid_sample: missing .* 'grid'"),
        (lambda: jax.jit(jdnn.resample)(X, 3), "size is traced"),
        (lambda: jax.vmap(jdnn.from_blocked)(GOOD["from_blocked"]["blocked"]), "an added axis"),
    ],
)
def test_other_mistakes(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(
    "shape", [(1, 2**23, 1, 1), (1, 2**14, 2**14, 1), (2**12, 2**10, 2**10, 1)]
)
def test_a_size_past_a_limit_is_refused(shape):
    with pytest.raises(ValueError, match="jdnn's limit is"):
        jax.eval_shape(lambda x: jdnn.roi_pool(x, of(1, 5), 1), jax.ShapeDtypeStruct(shape, "f"))
