"""The structures of XLA's foreign function interface that the runtime touches."""

import re

# The version that these structures were written for, which every handler reports. Later minor
# versions only append fields, and XLA itself refuses a version that it no longer serves.
VERSION = 0, 3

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
    "Scalar": {"dtype": "i32", "value": "ptr"},
    "Attrs": _PREFIX | {"size": "i64", "types": "ptr", "names": "ptr", "attrs": "ptr"},
    "CallFrame": _PREFIX
    | {"api": "ptr", "ctx": "ptr", "stage": "i32", "args": "%Args", "rets": "%Rets"}
    | {"attrs": "%Attrs"},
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
CONSTANTS = {"Extension_Metadata": 1, "Error_Code_RESOURCE_EXHAUSTED": 8, "Error_Code_INTERNAL": 13}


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
