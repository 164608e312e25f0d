"""Takes the GPU kernels to machine code with the `triton` package, on a host with no GPU."""

import dataclasses
import re
import subprocess
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import triton
from jax._src.lib.mlir import ir
from jax._src.pallas.triton.lowering import _new_ir_context
from triton.backends.compiler import GPUTarget

import jdnn
from tests.pallas.gpu.cuda import TRITON, lower_for_cuda
from tests.support import moving

SHARED_MEMORY = {80: 163 * 1024, 90: 227 * 1024}
# Bytes a thread. The smaller tiles that avoid these lose their 16-byte loads in bfloat16.
KNOWN_SPILLS = {("jdnn_roi_sum_dterms", 80): 12, ("jdnn_gather_back", 80): 148}
LEVELS = [(100, 152), (50, 76)]


def deform_conv(x, offset, weight, precision="default", **options):
    return jdnn.deform_conv(x, offset, weight, padding=1, precision=precision, **options)


def attention(value, locations, weights, **options):
    return jdnn.deform_attention(value, LEVELS, locations, weights, **options)


def roi(function, **options):
    return partial(function, output_size=7, **options), [(2, 100, 152, 256), (512, 5)]


# Real sizes: the function, and the shapes of its arguments.
WORKLOADS = {
    "deform_conv": (deform_conv, [(8, 64, 64, 128), (8, 64, 64, 18), (3, 3, 128, 128)]),
    "deform_conv with tails": (deform_conv, [(2, 61, 67, 200), (2, 61, 67, 90), (3, 3, 40, 120)]),
    "depthwise": (deform_conv, [(8, 64, 64, 128), (8, 64, 64, 18), (3, 3, 1, 128)]),
    "roi_align": roi(jdnn.roi_align),
    "roi_align max": roi(jdnn.roi_align, reduce="max"),
    "roi_pool": roi(jdnn.roi_pool),
    "roi_pool bilinear": roi(jdnn.roi_pool, method="bilinear"),
    "grid_sample": (jdnn.grid_sample, [(8, 128, 128, 64), (8, 128, 128, 2)]),
    "deform_attention": (attention, [(2, 19000, 8, 32), (2, 900, 8, 2, 4, 2), (2, 900, 8, 2, 4)]),
}


@dataclasses.dataclass
class Kernel:
    name: str
    triton_ir: str
    ptx: str
    shared: int
    spilled: int


def operations(parent):
    for region in parent.regions:
        for block in region.blocks:
            for child in block.operations:
                yield child
                yield from operations(child)


def compile_step(function, shapes, dtype, capability, folder, **options):
    """Every kernel of the forward pass and all gradients. Coordinates stay float32."""

    def run(*arrays):
        call = moving(
            partial(function, implementation="pallas", **options), arrays, range(len(arrays))
        )
        y, pull_back = jax.vjp(call, *arrays)
        return y, pull_back(y)

    likes = [jax.ShapeDtypeStruct(s, "f" if k == 1 else dtype) for k, s in enumerate(shapes)]
    module, kernels = lower_for_cuda(run, *likes, capability=capability).compiler_ir(), {}
    for operation in operations(module.operation):
        if "custom_call" in operation.operation.name and TRITON in str(
            operation.attributes["call_target_name"]
        ):
            settings = ir.DictAttr(operation.attributes["mhlo.backend_config"])
            bytecode = ir.StringAttr(settings["ir"]).value_bytes
            launch = {
                key: ir.IntegerAttr(settings[key]).value for key in ("num_warps", "num_stages")
            }
            with _new_ir_context():
                text = str(ir.Module.parse(bytecode))
            kernels[bytecode] = compile_kernel(text, launch, capability, folder)
    return list(kernels.values())


def compile_kernel(text, launch, capability, folder):
    (folder / "kernel.ttir").write_text(text)
    built = triton.compile(str(folder / "kernel.ttir"), GPUTarget("cuda", capability, 32), launch)
    assert built.asm["cubin"]
    ptx = built.asm["ptx"]
    (folder / "kernel.ptx").write_text(ptx)
    architecture = re.search(r"\.target (sm_\w+)", ptx)[1]
    command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    spilled = int(re.search(r"(\d+) bytes spill stores", report)[1])
    return Kernel(built.name, text, ptx, built.metadata.shared, spilled)


@pytest.mark.parametrize("capability", SHARED_MEMORY)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", WORKLOADS)
def test_kernels_fit_the_card(name, dtype, capability, tmp_path):
    kernels = compile_step(*WORKLOADS[name], dtype, capability, tmp_path)
    assert len(kernels) >= 2
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY[capability], kernel.name
        assert kernel.spilled <= KNOWN_SPILLS.get((kernel.name, capability), 0), kernel.name
        assert ("mma" in kernel.ptx) == name.startswith("deform_conv"), kernel.name
        assert re.search(r"ld\.global[.\w]*\.v4\.b32|cp\.async\.cg", kernel.ptx), kernel.name


def test_the_highest_precision_keeps_off_the_tensor_cores(tmp_path):
    kernels = compile_step(
        *WORKLOADS["deform_conv"], jnp.float32, 80, tmp_path, precision="highest"
    )
    assert [("mma" in kernel.ptx, "fma.rn.f32" in kernel.ptx) for kernel in kernels] == [
        (False, True)
    ] * 3


def test_float64_compiles(tmp_path, x64):
    for name in ("deform_conv", "roi_align"):
        kernels = compile_step(*WORKLOADS[name], jnp.float64, 90, tmp_path)
        assert all(
            ".f64" in kernel.ptx and kernel.shared <= SHARED_MEMORY[90] for kernel in kernels
        )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (deform_conv, [(130, 360, 360, 128), (130, 360, 360, 18), (3, 3, 128, 128)]),
        (WORKLOADS["roi_align"][0], [(600, 100, 152, 256), (172_000, 5)]),
    ],
)
def test_offsets_past_2_to_the_31_are_64_bit(function, shapes, tmp_path):
    for kernel in compile_step(function, shapes, jnp.bfloat16, 90, tmp_path):
        offsets = re.findall(
            r"tt\.addptr .*!tt\.ptr<bf16>>, tensor<(\d+x\d+x\w+)>", kernel.triton_ir
        )
        assert any(kind.endswith("i64") for kind in offsets), kernel.name
