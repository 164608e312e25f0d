"""Stored pickles of post-ops name their class as `jdnn.chain.PostOp`."""

from jdnn.post_ops.chain import PostOp

__all__ = ["PostOp"]
