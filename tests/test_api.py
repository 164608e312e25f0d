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
@pytest.mark.slow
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
