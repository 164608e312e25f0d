"""Keeps compiled code on disk, in the folder `jdnn` of JAX's persistent cache, if that is on.

An entry is a checksum and then its content. The checksum also covers the entry's name, which
follows from everything that decides the code, so a damaged or misplaced file is never used.
"""

import contextlib
import dataclasses
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path

import jax
import jaxlib
import llvmlite
import llvmlite.binding as llvm
import numpy as np

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _modules(package: Traversable) -> Iterator[tuple[str, str]]:
    """The name and digest of each file that Python could import, from a folder or an archive."""
    for entry in sorted(package.iterdir(), key=lambda entry: entry.name):
        stem, _, suffix = entry.name.partition(".")
        if entry.is_dir():
            yield from _modules(entry)
        elif stem.isidentifier() and suffix in ("py", "pyc") and entry.is_file():
            yield entry.name, hashlib.sha256(entry.read_bytes()).hexdigest()


# jdnn's source stands for its version, which a checkout does not raise with every change. It is
# read on import, so that it is the source that runs.
_SOURCE = list(_modules(resources.files("jdnn")))
_TOOLCHAIN = (
    hashlib.sha256(repr(_SOURCE).encode()).hexdigest(),
    [library.__version__ for library in (jax, jaxlib, llvmlite, np)],
    llvm.llvm_version_info,
)


def key(*facts: object) -> str:
    """A name for what these facts decide, by their `repr`, with this jdnn, JAX and LLVM."""
    return hashlib.sha256(repr((_TOOLCHAIN, facts)).encode()).hexdigest()[:32]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A file of the cache, which need not exist yet."""

    path: Path

    def read(self) -> bytes | None:
        try:
            stored = self.path.read_bytes()
        except OSError:
            return None
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        return content if checksum == self._checksum(content) else None

    def write(self, content: bytes) -> None:
        """Renames a whole file into place, as another process may be writing the same entry."""
        draft = self.path.with_name(f"draft-{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):  # A folder that cannot be written only costs time.
            self.path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(self._checksum(content) + content)
                os.replace(draft, self.path)
            finally:
                draft.unlink(missing_ok=True)

    def _checksum(self, content: bytes) -> bytes:
        name = f"{self.path.parent.name}/{self.path.name}"
        return hashlib.sha256(name.encode() + content).digest()


def entry(group: str, name: str) -> Entry | None:
    """None if the cache is off. Both names are `key`s."""
    folder = _folder(group)
    return Entry(folder / name) if folder else None


def remembered(entry: Entry | None, build: Callable[[], bytes]) -> bytes:
    """What `build` gave in an earlier process, or else gives now."""
    if entry is None:
        return build()
    content = entry.read()
    if content is None:
        content = build()
        entry.write(content)
    return content


def entries(group: str) -> list[bytes]:
    """Every sound entry of a group."""
    folder = _folder(group)
    return list(filter(None, (Entry(path).read() for path in folder.glob("*")))) if folder else []


def _folder(group: str) -> Path | None:
    settings = jax.config.values
    is_on = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_max_size"]
    root = settings["jax_compilation_cache_dir"]
    # A frozen application has no source to tell its versions apart by.
    if not (is_on and root and _SOURCE) or "://" in str(root):
        return None
    return Path(root, "jdnn", group)
