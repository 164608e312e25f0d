"""Writes api.md from the docstrings, and ratios.png from the first table in performance.md."""

import inspect
import pathlib
import re
import textwrap
from typing import Any

import jdnn

DOCS = pathlib.Path(__file__).parent
INTRODUCTION = """# API reference

`make docs` writes this page from the docstrings. [Rules and limits](rules.md) covers what all
functions share. Examples assume `import jax, jax.numpy as jnp, jdnn`.
"""


def signature(function: Any) -> str:
    """Names, kinds and defaults, without the annotations."""
    full = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in full.parameters.values()]
    return str(full.replace(parameters=bare, return_annotation=full.empty))


def public() -> dict[str, Any]:
    names = {name: getattr(jdnn, name) for name in sorted(jdnn.__all__, key=str.lower)}
    module = names.pop("post_ops")
    return (
        names | {"post_ops": module} | {f"post_ops.{n}": getattr(module, n) for n in module.__all__}
    )


def markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title == "Example":
            return f"```pycon\n{body}\n```\n"
        if title == "Returns":
            return f"Returns: {body}\n"
        return re.sub(r"^(\w+):", r"- `\1`:", f"**{title}**\n\n{body}\n", flags=re.M)

    return re.sub(
        r"^(Args|Attributes|Returns|Example):\n((?:  .*\n?)+)", section, docstring, flags=re.M
    )


def api_page() -> str:
    parts = [INTRODUCTION]
    for name, item in public().items():
        parts.append(f"## {name}\n")
        if callable(item):
            call = textwrap.fill(f"jdnn.{name}{signature(item)}", 96, subsequent_indent="    ")
            parts.append(f"```text\n{call}\n```\n")
        parts.append(markdown(inspect.getdoc(item) or "").strip() + "\n")
    return "\n".join(parts)


def draw_ratios() -> None:
    """The first layer of each operator."""
    from matplotlib.figure import Figure

    pattern = r"^\| ((?!model)(\w+).*?) \| (forward|step) \|.*\*\*([\d.]+)x\*\*"
    workloads: dict[str, str] = {}
    ratios: dict[str, dict[str, float]] = {"forward": {}, "step": {}}
    for name, operator, kind, ratio in re.findall(
        pattern, (DOCS / "performance.md").read_text(), re.M
    ):
        if workloads.setdefault(operator, name) == name:
            ratios[kind][operator] = float(ratio)
    figure = Figure(figsize=(8, 6.4), layout="constrained")
    axes = figure.subplots()
    for shift, (kind, label) in zip(
        (-0.2, 0.2), (("forward", "forward"), ("step", "forward and backward")), strict=True
    ):
        places = [list(workloads).index(operator) + shift for operator in ratios[kind]]
        bars = axes.barh(places, list(ratios[kind].values()), 0.38, label=label)
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log", xlim=(0.7, 170), xlabel="speed relative to the fastest peer, on two CPU cores"
    )
    axes.set_xticks([1, 2, 5, 10, 20, 50], [f"{n}x" for n in (1, 2, 5, 10, 20, 50)])
    axes.set_yticks(range(len(workloads)), list(workloads))
    axes.invert_yaxis()
    axes.legend(loc="center right")
    figure.savefig(DOCS / "ratios.png", dpi=90)


if __name__ == "__main__":
    (DOCS / "api.md").write_text(api_page())
    draw_ratios()
