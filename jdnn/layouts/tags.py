"""oneDNN's format tags, such as "nChw8c" and "OIhw4i16o4i".

A tag lists axes from slowest to fastest. A capital is the block index of a split axis, and the
number-letter pairs that follow are the positions inside the block, most significant first.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Sequence

_SPATIAL = ("w", "hw", "dhw")
_FAMILIES = [head + spatial for head in ("nc", "oi", "goi") for spatial in _SPATIAL] + ["nc", "oi"]


@dataclasses.dataclass(frozen=True)
class Tag:
    """`axes` is oneDNN's logical order, such as "nchw" or "goihw"; `outer` is the stored one."""

    axes: str
    outer: str
    inner: tuple[tuple[str, int], ...]

    @property
    def is_weights(self) -> bool:
        return "o" in self.axes

    @property
    def channels_last(self) -> str:
        """The order of the plain array: "nhwc", "hwio" or "ghwio"."""
        return "".join(sorted(self.axes, key="ngdhwcio".index))

    def block(self, axis: str) -> int:
        return math.prod(size for letter, size in self.inner if letter == axis)

    def stored_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        blocks = {a: -(-size // self.block(a)) for a, size in zip(self.axes, shape, strict=True)}
        return *(blocks[axis] for axis in self.outer), *(size for _, size in self.inner)

    @property
    def digits(self) -> list[int]:
        """The stored axes, reordered so that each logical axis has its digits together."""
        letters = [*self.outer, *(letter for letter, _ in self.inner)]
        return sorted(range(len(letters)), key=lambda k: self.axes.index(letters[k]))


def parse(tag: str) -> Tag:
    if not isinstance(tag, str):
        raise TypeError(f'tag is {tag!r}, but must be a string such as "nChw8c"')
    return _parse(tag)


@functools.cache
def _parse(tag: str) -> Tag:
    def refuse(needs: str) -> ValueError:
        return ValueError(f'tag is {tag!r}, but must {needs}, as in "nChw8c" or "gOIhw16i16o"')

    match = re.fullmatch(r"([A-Za-z]+)((?:[1-9][0-9]*[a-z])*)", tag)
    if not match:
        raise refuse("be letters followed by number-letter pairs")
    outer = match[1].lower()
    axes = next((family for family in _FAMILIES if sorted(family) == sorted(outer)), None)
    if axes is None:
        raise refuse("name n and c, or o, i and perhaps g, then w, hw or dhw, once each")
    inner = tuple((letter, int(size)) for size, letter in re.findall(r"(\d+)(.)", match[2]))
    if {letter for letter, _ in inner} != {c.lower() for c in match[1] if c.isupper()}:
        raise refuse("give a block size for each capital letter and for no other")
    return Tag(axes, outer, inner)
