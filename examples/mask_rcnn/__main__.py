"""Finds the objects in a photo with Mask R-CNN, and saves a picture of their boxes and masks.

The weights are a state dict of torchvision's maskrcnn_resnet50_fpn, such as the published
https://download.pytorch.org/models/maskrcnn_resnet50_fpn_coco-bf2d0c1e.pth
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from .config import Config
from .model import detect
from .picture import captions, draw
from .weights import load

COCO_CLASSES = 91


def coco_names() -> list[str]:
    from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

    return MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.mask_rcnn", description=__doc__)
    add = parser.add_argument
    add("photo", type=Path)
    add("weights", type=Path, help="a .pth or .safetensors file")
    add("--output", type=Path, default="detections.png", help="by default, %(default)s")
    add("--threshold", type=float, default=0.5, help="the score to exceed; by default, 0.5")
    add("--names", nargs="+", help="the classes after the background; by default, COCO's")
    add("--eps", type=float, help="batch norm's: 0 if fine-tuned from the published weights")
    add("--min-size", type=int, default=800, help="the shorter side, once resized; by default, 800")
    options = parser.parse_args()
    if options.output.suffix.lower() not in Image.registered_extensions():
        parser.error(f"--output is {options.output}, but must end in .png, .jpg or the like")
    if not options.output.parent.is_dir():
        parser.error(f"--output is {options.output}, but its folder does not exist")
    try:
        with Image.open(options.photo) as file:
            photo = np.asarray(ImageOps.exif_transpose(file).convert("RGB"))
    except OSError as error:
        parser.error(f"cannot read the photo: {error}")
    try:
        model = load(options.weights, options.eps)
    except Exception as error:  # Each format has its own errors for a damaged file.
        parser.error(f"cannot read the weights in {options.weights}: {error}")

    classes = len(model.heads.box.classes.bias)
    if options.names:
        names = ["background", *options.names]
        if len(names) != classes:
            parser.error(f"--names has {len(options.names)}, but the weights have {classes - 1}")
    else:
        names = coco_names() if classes == COCO_CLASSES else []

    found = detect(model, photo, Config(options.min_size, score_threshold=options.threshold))
    texts = captions(found, names)
    for text, box in zip(texts, found.boxes.tolist(), strict=False):
        print(text, "at", [round(corner) for corner in box])
    draw(photo, found, texts).save(options.output)
    print(f"Drew {len(texts)} detection(s) in {options.output}")


if __name__ == "__main__":
    main()
