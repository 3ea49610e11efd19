"""Reads the structs and enums that have a derive, from Rust as rustfmt lays it out."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass

STRING = r'"(?:\\.|[^"\\])*"'
CHARACTER = r"'(?:\\.|[^'\\])'"
VISIBILITY = r"(?:pub(?:\([^)]*\))? )?"


@dataclass
class Item:
    """A type, a field or a variant."""

    name: str
    # By attribute, its arguments: `#[arg(long, num_args = 2)]` is `{"long": "", "num_args": "2"}`.
    attributes: dict[str, dict[str, str]]
    # "struct" or "enum", a field's type, or the types in a variant's round brackets.
    type: str
    members: list["Item"]

    def arguments(self, attribute: str) -> dict[str, str]:
        return self.attributes.get(attribute, {})


def code(source: str) -> str:
    """The source on one line, with no comments."""
    pattern = f"({STRING}|{CHARACTER})|//[^\n]*"
    return " ".join(re.sub(pattern, r"\1", source, flags=re.DOTALL).split())


def top_level(text: str, marks: str) -> Iterator[int]:
    """Where `text` has one of `marks` outside all strings and brackets, or closing the outermost."""
    depth = 0
    for token in re.finditer(rf"{STRING}|{CHARACTER}|[-=]>|<<|(?<=\w)<|[][(){{}}>,]", text):
        depth += (token[0] in ("(", "[", "{", "<")) - (token[0] in (")", "]", "}", ">"))
        if depth == 0 and token[0] in marks:
            yield token.start()


def split(text: str) -> list[str]:
    commas = list(top_level(text, ","))
    bounds = zip([-1, *commas], [*commas, len(text)], strict=True)
    return [part for start, end in bounds if (part := text[start + 1 : end].strip())]


def bracketed(text: str) -> tuple[str, str]:
    """What lies within the bracket that `text` starts with, and what follows it."""
    end = next(top_level(text, ")]}"))
    return text[1:end].strip(), text[end + 1 :].strip()


def attributes(text: str) -> tuple[dict[str, dict[str, str]], str]:
    """The attributes that `text` starts with, and what follows them."""
    found: dict[str, dict[str, str]] = {}
    while text.startswith("#["):
        attribute, text = bracketed(text[1:])
        name, _, arguments = attribute.partition("(")
        for argument in split(arguments.removesuffix(")")):
            key, *value = re.split(r" = |(?=\()", argument, maxsplit=1)
            found.setdefault(name, {})[key.removeprefix("clap::")] = "".join(value)
    return found, text


def member(text: str) -> Item:
    found, text = attributes(text)
    match = re.fullmatch(rf"{VISIBILITY}(?:r#)?(\w+)(?:: (.*)|\((.*)\)| \{{(.*)\}})?", text)
    if not match:
        sys.exit(f"cannot list {text!r}")
    name, field, wrapped, fields = match.groups("")
    return Item(name, found, field or wrapped, [member(it) for it in split(fields)])


def derived(text: str, traits: set[str]) -> Iterator[Item]:
    """The types in `text`, which `code` has given, that derive any of `traits`."""
    for start in re.finditer(r"#\[derive\(", text):
        found, rest = attributes(text[start.start() :])
        if traits & found["derive"].keys():
            head = re.match(rf"{VISIBILITY}(struct|enum) (\w+) (?=\{{)", rest)
            if not head:
                sys.exit(f"cannot list {rest[:80]!r}")
            body, _ = bracketed(rest[head.end() :])
            yield Item(head[2], found, head[1], [member(it) for it in split(body)])


def words(name: str, separator: str) -> str:
    """A field's or a variant's name in lower case, as clap and serde spell it."""
    return re.sub(r"_|(?<=[a-z0-9])(?=[A-Z])", separator, name).lower()
