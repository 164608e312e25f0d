"""Lowers programs for an NVIDIA card that need not be there."""

import warnings

import jax
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

TRITON = "__gpu$xla.gpu.triton"


CARDS = {80: "NVIDIA A100-SXM4-80GB", 90: "NVIDIA H100 80GB HBM3"}


def lower_for_cuda(function, *arrays, capability=90):
    mesh = AbstractMesh((), (), abstract_device=AbstractDevice(CARDS[capability], None, "cuda"))
    with use_abstract_mesh(mesh), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*Triton backend is deprecated")
        return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))
