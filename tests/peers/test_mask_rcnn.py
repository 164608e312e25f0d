"""examples/mask_rcnn against torchvision, on the same seeded weights and photograph.

Each stage starts from torchvision's input to it, so that a failure names the stage.
"""

import argparse
import copy
import re
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from skimage import data
from torchvision.models.detection._utils import overwrite_eps
from torchvision.ops import FrozenBatchNorm2d

from benchmarks.mask_rcnn import seeded_torchvision
from examples.mask_rcnn import __main__ as command
from examples.mask_rcnn import heads, rpn, training
from examples.mask_rcnn.backbone import feature_pyramid
from examples.mask_rcnn.config import Config
from examples.mask_rcnn.model import detect, preprocess
from examples.mask_rcnn.weights import from_state_dict, load

# It is resized to 150x223 and padded to 160x224, so that P6's strides are 53 and 56.
PHOTO = data.coffee()[::3, ::3]
CLASSES = 7
CONFIG = Config(
    min_size=150,
    candidates_per_level=40,
    proposals=100,
    detections=24,
    score_threshold=0.7,
    sampled_anchors=64,
    sampled_proposals=32,
)
# One for each level from P2 to P5. The last two reach past the image.
BOXES = np.float32([[9, 20, 70, 61], [30, 5, 200, 140], [-40, -60, 260, 200], [0, 0, 500, 450]])


@pytest.fixture(scope="module")
def peer():
    return seeded_torchvision(
        num_classes=CLASSES,
        min_size=CONFIG.min_size,
        rpn_pre_nms_top_n_test=CONFIG.candidates_per_level,
        rpn_pre_nms_top_n_train=CONFIG.candidates_per_level,
        rpn_post_nms_top_n_test=CONFIG.proposals,
        rpn_post_nms_top_n_train=CONFIG.proposals,
        rpn_batch_size_per_image=CONFIG.sampled_anchors,
        box_detections_per_img=CONFIG.detections,
        box_score_thresh=CONFIG.score_threshold,
        box_batch_size_per_image=CONFIG.sampled_proposals,
    )


@pytest.fixture(scope="module")
def model(peer):
    return from_state_dict(peer.state_dict())


@pytest.fixture(scope="module")
def theirs(peer):
    """What torchvision's stages give."""
    photo = torch.tensor(PHOTO).permute(2, 0, 1) / 255
    images, _ = peer.transform([photo])
    features = peer.backbone(images.tensors)
    (proposals,), _ = peer.rpn(images, features)
    return SimpleNamespace(
        images=images,
        size=tuple(images.image_sizes[0]),
        features=features,
        pyramid=[channels_last(level) for level in features.values()],
        proposals=proposals,
        found=peer([photo])[0],
    )


def channels_last(tensor):
    return tensor.permute(0, 2, 3, 1).numpy()


def padded(tensor, rows):
    return np.pad(tensor.numpy(), [(0, rows - len(tensor))] + [(0, 0)] * (tensor.ndim - 1))


def assert_close(got, expected, tolerance=1e-4):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def test_preprocessing(theirs):
    image, size = jax.jit(preprocess, static_argnums=1)(PHOTO, CONFIG)
    assert size == theirs.size
    assert_close(image, channels_last(theirs.images.tensors))


@pytest.mark.parametrize("sides", [(480, 640), (427, 640), (333, 500), (1201, 377), (61, 61)])
def test_the_default_size_is_torchvisions(peer, sides):
    transform = copy.copy(peer.transform)
    transform.min_size = (800,)
    images, _ = transform([torch.zeros(3, *sides)])
    image, _ = jax.eval_shape(lambda: preprocess(jnp.zeros((*sides, 3), jnp.uint8), Config()))
    assert image.shape[1:3] == images.tensors.shape[2:]


@pytest.mark.parametrize("photo", [PHOTO / 255, PHOTO[..., 0], PHOTO[None], PHOTO.T])
def test_other_photos_are_refused(model, photo):
    with pytest.raises(ValueError, match=r"must be uint8 \[H, W, 3\]"):
        detect(model, photo)


def test_the_feature_pyramid(model, theirs):
    pyramid = jax.jit(feature_pyramid)(model.backbone, channels_last(theirs.images.tensors))
    for got, expected in zip(pyramid, theirs.pyramid, strict=True):
        assert_close(got, expected)


def test_anchors_and_proposals(peer, model, theirs):
    levels = jax.jit(rpn.predict)(model.heads.rpn, theirs.pyramid)
    features = list(theirs.features.values())
    (anchors,) = peer.rpn.anchor_generator(theirs.images, features)
    np.testing.assert_array_equal(np.concatenate([level.anchors for level in levels]), anchors)
    for level, objectness, deltas in zip(levels, *peer.rpn.head(features), strict=True):
        assert_close(level.objectness, channels_last(objectness).ravel())
        assert_close(level.deltas, channels_last(deltas).reshape(-1, 4))

    proposals = jax.jit(rpn.propose, static_argnums=(1, 2))(levels, theirs.size, CONFIG)
    assert 50 < len(theirs.proposals) < CONFIG.proposals
    assert_close(proposals, padded(theirs.proposals, CONFIG.proposals))


def their_box_head(peer, theirs, boxes):
    pooled = peer.roi_heads.box_roi_pool(theirs.features, [boxes], [theirs.size])
    return peer.roi_heads.box_predictor(peer.roi_heads.box_head(pooled))


def test_the_box_head(peer, model, theirs):
    boxes = np.resize(np.concatenate([BOXES, theirs.proposals]), (CONFIG.proposals, 4))
    logits, deltas = jax.jit(heads.classify)(model.heads.box, theirs.pyramid, boxes)
    their_logits, their_deltas = their_box_head(peer, theirs, torch.tensor(boxes))
    assert_close(logits, their_logits)
    assert_close(deltas, their_deltas.reshape(-1, CLASSES, 4))


@pytest.mark.parametrize("threshold", [0.05, CONFIG.score_threshold, 1.0])
def test_the_choice_of_detections(peer, theirs, threshold, monkeypatch):
    """Too many candidates, too few, and none. The padding's logits would win if they counted."""
    monkeypatch.setattr(peer.roi_heads, "score_thresh", threshold)
    logits, deltas = their_box_head(peer, theirs, theirs.proposals)
    (boxes,), (scores,), (labels,) = peer.roi_heads.postprocess_detections(
        logits, deltas, [theirs.proposals], [theirs.size]
    )
    inputs = logits, deltas.reshape(-1, CLASSES, 4), theirs.proposals
    inputs = [padded(tensor, CONFIG.proposals) for tensor in inputs]
    inputs[0][len(logits) :, 1] = 10
    select = jax.jit(heads.select, static_argnums=(3, 4))
    chosen = select(*inputs, theirs.size, CONFIG._replace(score_threshold=threshold))
    for got, expected in zip(chosen, (boxes, labels, scores), strict=True):
        assert_close(got, padded(expected, CONFIG.detections), 1e-6)


def test_the_mask_head(peer, model, theirs):
    boxes = np.concatenate([BOXES, theirs.proposals])[: CONFIG.detections]
    rows = np.arange(len(boxes))
    pooled = peer.roi_heads.mask_roi_pool(theirs.features, [torch.tensor(boxes)], [theirs.size])
    expected = peer.roi_heads.mask_predictor(peer.roi_heads.mask_head(pooled))
    got = jax.jit(heads.segment)(model.heads.mask, theirs.pyramid, boxes, rows % CLASSES)
    assert_close(got, expected[rows, rows % CLASSES])


def test_the_final_detections(model, theirs):
    expected = theirs.found | {"masks": theirs.found["masks"][:, 0]}
    assert 8 <= len(expected["labels"]) < CONFIG.detections
    assert len(expected["labels"].unique()) > 1
    for name, got in detect(model, PHOTO, CONFIG)._asdict().items():
        assert_close(got, padded(expected[name], CONFIG.detections), 2e-4)


def test_the_command_lists_and_draws_the_detections(peer, theirs, tmp_path, monkeypatch, capsys):
    photo, weights, output = (str(tmp_path / name) for name in ("in.png", "model.pth", "out.png"))
    Image.fromarray(PHOTO).save(photo)
    torch.save({"model": peer.state_dict(), "args": argparse.Namespace(epochs=26)}, weights)
    monkeypatch.setattr(command, "Config", lambda *_, **__: CONFIG)  # This one is compiled.
    names = "abcdef"
    monkeypatch.setattr("sys.argv", ["", photo, weights, "--output", output, "--names", *names])
    command.main()
    *lines, _ = capsys.readouterr().out.splitlines()
    assert [line[0] for line in lines] == [names[k - 1] for k in theirs.found["labels"]]
    is_painted = (np.asarray(Image.open(output)) != PHOTO).any(-1)
    assert is_painted[(theirs.found["masks"] > 0.51).any(0)[0]].mean() > 0.99
    assert not is_painted.all()


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors"])
def test_the_command_names_a_damaged_file(name, tmp_path, monkeypatch, capsys):
    Image.fromarray(PHOTO).save(tmp_path / "in.png")
    (tmp_path / name).write_bytes(b"PK\x03\x04 and no more")
    monkeypatch.setattr("sys.argv", ["", str(tmp_path / "in.png"), str(tmp_path / name)])
    with pytest.raises(SystemExit):
        command.main()
    assert f"cannot read the weights in {tmp_path / name}" in capsys.readouterr().err


def old_name(name):
    name = re.sub(r"(_blocks\.\d)\.0", r"\1", name).replace("head.conv.0.0", "head.conv")
    return re.sub(r"mask_head\.(\d)\.0", lambda m: f"mask_head.mask_fcn{int(m[1]) + 1}", name)


def test_the_published_checkpoints_names_and_eps(peer, tmp_path):
    state = {name: value.clone() for name, value in peer.state_dict().items() if value.ndim}
    state["backbone.body.bn1.running_var"][:8] = 1e-6
    old = {old_name(name): value for name, value in state.items()}
    assert len(old.keys() - state.keys()) == 2 * (8 + 1 + 4)
    copy.deepcopy(peer).load_state_dict(old)  # torchvision knows them as its old names.

    save_file(old, tmp_path / "old.safetensors")
    published = load(tmp_path / "old.safetensors")
    chex.assert_trees_all_equal(published, from_state_dict(state, eps=0))

    norm = FrozenBatchNorm2d(64)
    norm.load_state_dict({k: state[f"backbone.body.bn1.{k}"] for k in norm.state_dict()})
    for model, eps in (from_state_dict(state), norm.eps), (published, 0.0):
        overwrite_eps(norm, eps)
        assert_close(model.backbone.stem.bias, norm(torch.zeros(1, 64, 1, 1)).ravel(), 1e-6)


@pytest.mark.parametrize(
    ("name", "save"), [("half.pth", torch.save), ("half.safetensors", save_file)]
)
def test_weights_in_bfloat16(peer, tmp_path, name, save):
    half = {key: tensor.bfloat16() for key, tensor in peer.state_dict().items()}
    save(half, tmp_path / name)
    widened = {key: tensor.float() for key, tensor in half.items()}
    chex.assert_trees_all_equal(load(tmp_path / name), from_state_dict(widened))


def test_a_torch_that_could_run_a_files_code_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(RuntimeError, match=r"install 2\.10"):
        load("never-opened.pth")


def test_another_models_weights_are_refused(peer):
    state = dict(peer.state_dict())
    with pytest.raises(ValueError, match=r"have 'backbone\.body\.layer3\.6\.conv1\.weight'"):
        from_state_dict(state | {"backbone.body.layer3.6.conv1.weight": torch.zeros(1)})
    del state["roi_heads.mask_head.0.0.bias"]
    with pytest.raises(ValueError, match=r"lack 'roi_heads\.mask_head\.0\.0\.bias'"):
        from_state_dict(state)


def test_a_sample_is_random_and_within_its_quota():
    kinds = np.repeat([1, 0, -1], [6, 5, 9])
    draw = jax.jit(jax.vmap(lambda key: training.sample(key, kinds > 0, kinds == 0, 8, 0.25)))
    rows, is_real = map(np.asarray, draw(jax.random.split(jax.random.key(0), 600)))
    assert (is_real == (np.arange(8) < 7)).all()
    assert (kinds[rows[:, :7]] == [1, 1, 0, 0, 0, 0, 0]).all()
    np.testing.assert_allclose(np.bincount(rows[:, :2].ravel()), 200, atol=45)


def assert_gradients_close(got, expected):
    """Rounding switches a few of a million relus, and each switch shows in the layers before it."""
    assert np.linalg.norm(got - expected) <= 5e-3 * np.linalg.norm(expected)


def last_layers(heads):
    rpn, box, mask = heads
    return rpn.objectness, rpn.deltas, box.classes, box.deltas, mask.classes


@pytest.mark.parametrize("to_pyramid", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_a_training_step_of_the_heads(peer, model, theirs, to_pyramid, monkeypatch):
    """Both sides sample the first rows, since their generators differ."""
    monkeypatch.setattr(torch, "randperm", torch.arange)
    monkeypatch.setattr(jax.random, "uniform", lambda _, shape: jnp.linspace(1, 0, *shape))
    # The last is padding.
    boxes = np.float32([[62, 8, 155, 115], [28, 25, 180, 145], [120, 22, 150, 50], [5, 5, 60, 60]])
    labels = np.int32([3, 1, 6, 0])
    y, x = np.indices(theirs.size)
    masks = np.uint8(
        [np.hypot((x - a) / (c - a) - 0.5, (y - b) / (d - b) - 0.5) < 0.5 for a, b, c, d in boxes]
    )

    @jax.default_matmul_precision("highest")  # The direct kernels compile sooner.
    def total(heads, pyramid, targets):
        losses = training.losses(heads, pyramid, theirs.size, targets, jax.random.key(0), CONFIG)
        return sum(losses.values()), losses

    step = jax.jit(jax.grad(total, argnums=(0, 1) if to_pyramid else (0,), has_aux=True))
    for count in 3, 0:  # With objects, and without.
        student = copy.deepcopy(peer).train().requires_grad_()
        features = {name: x.clone().requires_grad_() for name, x in theirs.features.items()}
        target = {"boxes": boxes, "labels": np.int64(labels), "masks": masks}
        target = {name: torch.tensor(array[:count]) for name, array in target.items()}
        proposals, first = student.rpn(theirs.images, features, [target])
        _, second = student.roi_heads(features, proposals, [theirs.size], [target])
        sum((first | second).values()).backward()

        targets = training.Targets(boxes, np.where(np.arange(4) < count, labels, 0), masks)
        (of_heads, *of_pyramid), losses = step(model.heads, theirs.pyramid, targets)
        assert losses.keys() == (first | second).keys()
        for name, loss in (first | second).items():
            assert loss > 0 or not count
            assert_close(losses[name], loss.detach())
        # The loader only rearranges the heads' weights, so it can rearrange their gradients too.
        gradients = {name: p.grad for name, p in student.named_parameters() if p.grad is not None}
        expected = from_state_dict(student.state_dict() | gradients).heads
        jax.tree.map(assert_close, last_layers(of_heads), last_layers(expected))
        jax.tree.map(assert_gradients_close, of_heads, expected)
        for levels in of_pyramid:
            for got, level in zip(levels, features.values(), strict=True):
                assert_gradients_close(got, channels_last(level.grad))
