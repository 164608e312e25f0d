"""Mask R-CNN with a ResNet-50 FPN, as torchvision's `maskrcnn_resnet50_fpn`, in JAX on jdnn.

model.py       `detect`, from a photo to boxes, labels, scores and masks. Start here
config.py      the settings
weights.py     the parameters, and how a torchvision state dict becomes them
backbone.py    ResNet-50 and the feature pyramid
rpn.py         anchors, and the region proposal network
heads.py       the box head, the choice of detections, and the mask head
boxes.py       boxes as offsets from other boxes
training.py    the losses
picture.py     draws detections on their photo
"""
