"""What the files in `files` were made from. Commit 9e30465 wrote them, on JAX 0.10.2.

    python -m tests.released.write folder

Users hold files like them, so never write them again: give a later release its own folder.
"""

import pathlib
import pickle
import sys

import numpy as np

import jdnn
from docs import generate
from jdnn import post_ops


def scrambled(*shape):
    """Quarters from -2 to 2, by a formula that no library's release can change."""
    return (np.arange(np.prod(shape)) * 7 % 17 / 4 - 2).astype(np.float32).reshape(shape)


X = scrambled(2, 3, 2, 11)
WEIGHT = scrambled(2, 2, 11, 5)
PER_CHANNEL = scrambled(11)
ELTWISE = (
    "abs clip clip_v2 elu exp gelu_erf gelu_tanh hardsigmoid hardswish linear log logistic mish "
    "pow relu round soft_relu sqrt square swish tanh"
).split()
BINARY = "add sub mul div min max ge gt le lt eq ne".split()


def chain():
    """Each kind of post-op, and each kind of operand."""
    return [
        post_ops.binary("mul", PER_CHANNEL),
        post_ops.sum(jdnn.to_blocked(X, "nChw8c"), scale=0.5, zero_point=1),
        post_ops.prelu(PER_CHANNEL / 4),
        post_ops.binary("select", -3.0, where=X[:, :, :1, :1] < 1),
        post_ops.eltwise("linear", 2.0, 0.25),
    ]


def write(folder):
    blocked = {"x": jdnn.to_blocked(X, "nChw8c"), "weight": jdnn.to_blocked(WEIGHT, "OIhw4i4o")}
    steps = {name: post_ops.eltwise(name) for name in ELTWISE}
    steps |= {name: post_ops.binary(name, 0.5) for name in BINARY}
    public = {name: item for name, item in generate.public().items() if callable(item)}
    files = {
        "x.bits": np.asarray(jdnn.binarize(X)).tobytes(),
        "weight.bits": np.asarray(jdnn.binarize(WEIGHT, axis=-2)).tobytes(),
        "x.nChw8c": np.asarray(blocked["x"].data).tobytes(),
        "weight.OIhw4i4o": np.asarray(blocked["weight"].data).tobytes(),
        "blocked.pickle": pickle.dumps(blocked),
        "chain.pickle": pickle.dumps(chain()),
        "steps.pickle": pickle.dumps(steps),
        "signatures.txt": "".join(
            f"{name}{generate.signature(item)}\n" for name, item in public.items()
        ).encode(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)


if __name__ == "__main__":
    write(pathlib.Path(sys.argv[1]))
