"""The public surface, and the documentation of it."""

import doctest
import pathlib
import re

import jax
import jax.numpy as jnp
import pytest

import jdnn
from docs import generate
from tests.support import cpu_only, run_python

ROOT = pathlib.Path(__file__).parent.parent
ROUTED = "layout='channels_last', implementation=None)"
# Programs depend on these. A release may add to them, and may change nothing.
SIGNATURES = {
    "bias_add": "(x, bias, *, layout='channels_last')",
    "binarize": "(x, threshold=0.0, *, invert=None, axis=-1, implementation=None)",
    "binary_conv": "(x_bits, weight_bits, *, channels, stride=1, padding=0, dilation=1, groups=1, "
    f"pad_value=0, {ROUTED}",
    "Blocked": "(data, tag, shape)",
    "conv_transpose": "(x, weight, bias=None, *, stride=1, padding=0, output_padding=0, "
    f"dilation=1, groups=1, post_ops=(), dtype=None, precision=None, {ROUTED}",
    "deform_attention": "(value, spatial_shapes, locations, weights, *, implementation=None)",
    "deform_conv": "(x, offset, weight, bias=None, *, mask=None, stride=1, padding=0, dilation=1, "
    f"border='zeros', precision=None, {ROUTED}",
    "from_blocked": "(blocked, *, layout='channels_last')",
    "grid_sample": "(x, grid, *, method='linear', padding_mode='zeros', align_corners=False, "
    + ROUTED,
    "resample": "(x, size=None, *, scale=None, method='linear', coordinates='half_pixel', "
    "rounding='half_up', antialias=False, cubic_a=-0.75, exclude_outside=False, post_ops=(), "
    f"dtype=None, {ROUTED}",
    "roi_align": "(x, rois, output_size, *, spatial_scale=1.0, sampling_ratio=-1, aligned=False, "
    f"reduce='mean', {ROUTED}",
    "roi_pool": "(x, rois, output_size, *, method='max', spatial_scale=1.0, bin_edges='exact', "
    f"end_marker=False, {ROUTED}",
    "sign_ste": "(x, threshold=0.0, *, axis=-1)",
    "to_blocked": "(x, tag, *, layout='channels_last')",
    "unpack_bits": "(bits, count, *, axis=-1)",
    "post_ops.binary": "(name, other, *, where=None)",
    "post_ops.eltwise": "(name, alpha=None, beta=None)",
    "post_ops.prelu": "(weight)",
    "post_ops.sum": "(old, scale=1.0, zero_point=0.0)",
}


def test_public_names_and_signatures():
    found = {k: generate.signature(item) for k, item in generate.public().items() if callable(item)}
    assert found == SIGNATURES


def test_the_api_page_is_current():
    assert (ROOT / "docs/api.md").read_text() == generate.api_page(), "run `make docs`"


@pytest.mark.parametrize("name", [name for name in generate.public() if "." not in name])
def test_docstring_examples(name):
    names = {"jax": jax, "jnp": jnp, "jdnn": jdnn}
    examples = doctest.DocTestParser().get_doctest(
        getattr(jdnn, name).__doc__, names, name, None, 0
    )
    failed, attempted = doctest.DocTestRunner().run(examples)
    assert attempted and not failed


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@cpu_only
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_examples_in_the_manual(page, tmp_path):
    """A page's examples run in order, as a reader would run them. They hold assertions."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
    code = "\n".join([f"import jdnn, os; os.chdir({str(tmp_path)!r})", *blocks, "print('done')"])
    assert run_python(code).endswith("done\n")


def test_links_in_the_manual():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_importing_starts_no_backend_and_changes_no_setting():
    code = """
import os, jax, jax.experimental.pallas
before = dict(jax.config.values), dict(os.environ)
import jdnn
assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)
jax.config.update("jax_num_cpu_devices", 3)  # This raises once a backend has started.
print(jax.device_count())
"""
    assert run_python(code) == "3\n"


def test_the_package_uses_only_public_jax():
    assert not [path for path in ROOT.glob("jdnn/**/*.py") if "jax._src" in path.read_text()]
