"""The call for which kernels are being built: it names them in profiles, and in the disk cache."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator

from jdnn.pallas.llvm import cache


@dataclasses.dataclass
class _Origin:
    title: str
    group: str
    variant: object
    schedule: str = ""
    kernels: int = 0
    launch: object = None


_current = contextvars.ContextVar[_Origin | None]("origin", default=None)


@contextlib.contextmanager
def building_for(title: str, group: str, variant: object) -> Iterator[None]:
    """Promises that a `cache.key` and a variant of it decide each kernel built inside, in order.

    A later process then finds a kernel without tracing it, which takes longer than LLVM does.
    """
    token = _current.set(_Origin(title, group, variant))
    try:
        yield
    finally:
        _current.reset(token)


def note_schedule(schedule: str) -> None:
    if origin := _current.get():
        origin.schedule = schedule


def note_launch(*launch: object) -> None:
    """Starts the call's next kernel. These facts join its name on disk.

    So even if the promise is broken, no stored kernel meets buffers that it was not built for.
    """
    if origin := _current.get():
        origin.kernels, origin.launch = origin.kernels + 1, launch


def label(name: str) -> str:
    """What a profile calls a kernel: its call's title, the last schedule chosen, and its name."""
    if (origin := _current.get()) is None:
        return name
    return "-".join([origin.title, *[origin.schedule] * (origin.schedule not in name), name])


def entry(name: str) -> cache.Entry | None:
    """Where the disk keeps the code of the kernel whose launch was last noted, if anywhere."""
    if (origin := _current.get()) is None:
        return None
    key = cache.key(origin.variant, origin.kernels, origin.schedule, origin.launch, name)
    return cache.entry(origin.group, key)
