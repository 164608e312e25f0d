"""The model's settings, which are static under `jit`."""

from typing import NamedTuple


class Config(NamedTuple):
    """The defaults are torchvision's, and the comments give its names."""

    min_size: int = 800
    max_size: int = 1333
    candidates_per_level: int = 1000  # rpn_pre_nms_top_n_test; it trains with 2000
    proposals: int = 1000  # rpn_post_nms_top_n_test; it trains with 2000
    proposal_iou: float = 0.7  # rpn_nms_thresh
    detections: int = 100  # box_detections_per_img
    detection_iou: float = 0.5  # box_nms_thresh
    score_threshold: float = 0.05  # box_score_thresh
    sampled_anchors: int = 256  # rpn_batch_size_per_image
    sampled_proposals: int = 512  # box_batch_size_per_image
