"""Prints what C headers and .proto files declare, an item a line.

It knows the forms that this project uses, and fails on any other, so that none goes unlisted.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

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


for path in map(Path, sys.argv[1:]):
    source = re.sub(r"//.*|/\*(?s:.*?)\*/", "", path.read_text())
    print(*(header if path.suffix == ".h" else protocol)(source), sep="\n")
