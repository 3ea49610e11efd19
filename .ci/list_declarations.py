"""Prints the public items that rustdoc does not know, one a line.

    list_declarations.py header FILE...     a C header
    list_declarations.py protocol FILE...   .proto files
    list_declarations.py python FOLDER      a Python package
    list_declarations.py flags PATH...      the command lines that these Rust files define
    list_declarations.py segment FOLDER     the format of shared memory

It knows the forms that this project uses, and fails on any other, so that none goes unlisted.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from declarations.flags import flags
from declarations.python import package
from declarations.segment import segment

# The include guard has no value, and the revision is meant to rise.
UNLISTED = ("PACELINE_H", "PACELINE_REVISION")


def statements(text: str) -> Iterator[tuple[list[str], str, str]]:
    """Each statement, after the heads of the blocks around it and before the mark that ends it."""
    blocks: list[str] = []
    for words, mark in re.findall(r"([^;{}]*)([;{}])", text):
        statement = " ".join(words.split())
        if mark == "}":
            blocks.pop()
            continue
        yield blocks, statement, mark
        if mark == "{":
            blocks.append(statement)


def header(text: str) -> Iterator[str]:
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    for name, value in re.findall(r"^#define (\w+)(.*)", text, flags=re.MULTILINE):
        if name not in UNLISTED:
            yield f"#define {name}{value}"
    code = re.sub(r"^#.*", "", text, flags=re.MULTILINE)
    # A struct's line has the number of its fields, since one more changes its size.
    struct = re.compile(r"typedef struct (\w+) \{([^{}]*)\} (\w+);")
    for tag, body, name in struct.findall(code):
        fields = [field for _, field, _ in statements(body)]
        yield f"typedef struct {tag} {{ {len(fields)} fields }} {name}"
        yield from (f"{name} field {at}: {field}" for at, field in enumerate(fields))
    for _, statement, mark in statements(struct.sub("", code)):
        if mark != ";" or not re.fullmatch(r"typedef .*|.*\)", statement):
            sys.exit(f"cannot list {statement!r}")
        yield statement


def protocol(text: str) -> Iterator[str]:
    for blocks, statement, _ in statements(text):
        yield ": ".join([*blocks, statement])


def declarations(kind: str, paths: list[Path]) -> Iterable[str]:
    match kind, paths:
        case "header" | "protocol", _:
            read = header if kind == "header" else protocol
            sources = (re.sub(r"//.*|/\*(?s:.*?)\*/", "", it.read_text()) for it in paths)
            return [line for source in sources for line in read(source)]
        case "python", [folder]:
            return package(folder)
        case "flags", _:
            return flags([it for at in paths for it in (at.rglob("*.rs") if at.is_dir() else [at])])
        case "segment", [folder]:
            return segment(folder)
    sys.exit(__doc__)


print(*declarations("".join(sys.argv[1:2]), [Path(it) for it in sys.argv[2:]]), sep="\n")
