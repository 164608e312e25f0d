"""The structures of XLA's foreign function interface that the runtime touches."""

import functools
import pathlib
import platform
import re

import jaxlib

HEADER = pathlib.Path(jaxlib.__file__).parent / "include/xla/ffi/api/c_api.h"
KNOWN_VERSIONS = ((0, 3), (0, 4), (0, 5))

_PREFIX = {"struct_size": "i64", "extension_start": "ptr"}

# Field names and LLVM types, in the header's order and up to the last field that is used.
STRUCTS: dict[str, dict[str, str]] = {
    "Extension": {"struct_size": "i64", "type": "i32", "next": "ptr"},
    "Api_Version": _PREFIX | {"major_version": "i32", "minor_version": "i32"},
    "Metadata": {"struct_size": "i64", "api_version": "%Api_Version", "traits": "i32"},
    "Metadata_Extension": {"extension_base": "%Extension", "metadata": "ptr"},
    "Buffer": _PREFIX | {"dtype": "i32", "data": "ptr"},
    "Args": _PREFIX | {"size": "i64", "types": "ptr", "args": "ptr"},
    "Rets": _PREFIX | {"size": "i64", "types": "ptr", "rets": "ptr"},
    "CallFrame": _PREFIX
    | {"api": "ptr", "ctx": "ptr", "stage": "i32", "args": "%Args", "rets": "%Rets"},
    "Error_Create_Args": _PREFIX | {"message": "ptr", "errc": "i32"},
    "Error_Destroy_Args": _PREFIX | {"error": "ptr"},
    "ThreadPool_Schedule_Args": _PREFIX | {"ctx": "ptr", "task": "ptr", "data": "ptr"},
    "ThreadPool_NumThreads_Args": _PREFIX | {"ctx": "ptr", "num_threads": "ptr"},
    "Api": _PREFIX
    | {
        "api_version": "%Api_Version",
        "internal_api": "ptr",
        "Error_Create": "ptr",
        "unused_1": "[1 x ptr]",
        "Error_Destroy": "ptr",
        "unused_2": "[8 x ptr]",
        "ThreadPool_Schedule": "ptr",
        "ThreadPool_NumThreads": "ptr",
    },
}
CONSTANTS = {"Extension_Metadata": 1, "Error_Code_RESOURCE_EXHAUSTED": 8}


@functools.cache
def version() -> tuple[int, ...]:
    """The (major, minor) version in the header that jaxlib ships; empty if there is none."""
    text = HEADER.read_text() if HEADER.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_(?:MAJOR|MINOR) (\d+)", text)))


def why_unavailable() -> str | None:
    """The reason that compiled kernels cannot run in this process, if there is one."""
    system, machine = platform.system(), platform.machine()
    if system not in ("Linux", "Darwin") or machine not in ("x86_64", "aarch64", "arm64"):
        return f"they need Linux or macOS on x86-64 or ARM64, and this is {system} on {machine}"
    if version() not in KNOWN_VERSIONS:
        found = ".".join(map(str, version())) or "unknown"
        return f"this jaxlib has version {found} of XLA's FFI, which this jdnn does not know"
    return None


def expand(text: str, structs: dict[str, dict[str, str]]) -> str:
    """Declares `structs`, and rewrites each `field Struct.a.b of %p` as that field's address."""

    def address(match: re.Match[str]) -> str:
        outer, *path = match[1].split(".")
        struct, indices = outer, ""
        for name in path:
            indices += f", i32 {list(structs[struct]).index(name)}"
            struct = structs[struct][name].lstrip("%")
        return f"getelementptr %{outer}, ptr {match[2]}, i32 0{indices}"

    types = [f"%{name} = type {{{', '.join(fields.values())}}}" for name, fields in structs.items()]
    return "\n".join([*types, re.sub(r"field ([\w.]+) of (%\w+)", address, text)])
