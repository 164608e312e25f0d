"""Lowers programs for an NVIDIA card that need not be there."""

import re

import jax

from jdnn.pallas.llvm.cuda import PTX_CALL


def lower_for_cuda(function, *arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))


def kernels_of(lowered):
    """The name and the PTX of each kernel that a lowered program calls."""

    def unescaped(text):
        return re.sub(
            r"\\(\\|[0-9A-F]{2})", lambda m: m[1] if m[1] == "\\" else chr(int(m[1], 16)), text
        )

    calls = [line for line in lowered.as_text().splitlines() if PTX_CALL in line]
    configs = [unescaped(re.search(r'backend_config = "([^"]*)"', call)[1]) for call in calls]
    fields = [dict(re.findall(r'(\w+) = "([^"]*)"', config)) for config in configs]
    return [(each["name"], unescaped(each["kernel_data"])) for each in fields]
