"""Lists the format of a publisher's segment, from the code that writes and reads it.

Each fact has a pattern, which finds it in any of the files. If code is renamed or rearranged,
change the pattern: the listing must stay as it is.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .rust import Item, code, derived, words

# A number, or the name of a constant.
N = r"(0x[0-9A-F_]+|\d[\d_]*|[A-Z][A-Z_]+)"

FACTS = {
    "file: named {}": r'folder\.join\(format!\("(.*?)", \w+::user\(\)\)\)',
    "file: in {} by default": r'const FOLDER: &str = "(.*?)"',
    "header: starts with {}": r'const MAGIC: .*? = \*b"(.*?)"',
    "header: format {}": r"const FORMAT: u32 = (.*?);",
    "header: {} bytes": r"const HEADER_BYTES: usize = (.*?);",
    "header: the magic, format, checksum, seats, inboxes, list's bytes and 0, as u32": (
        r"let counts = \[seats, inboxes, \w+\.len\(\), 0\]\.map\(\|it\| it as u32\); "
        r"let fields = \[FORMAT, checksum\(bytes_of\(&counts\), &\w+\)\]; "
        r"let header = \[&MAGIC, bytes_of\(&fields\), bytes_of\(&counts\)\]"
    ),
    "header: the checksum is a CRC-32 of the counts, and then of the list": (
        r"crc32fast::Hasher::new\(\); \w+\.update\(counts\); \w+\.update\(\w+\); \w+\.finalize"
    ),
    "header: at most {} seats": r"const MAX_SEATS: usize = (.*?);",
    "header: a list of at most {} bytes": r"const MAX_LAYOUT_BYTES: usize = (.*?);",
    "words: start at byte {}, and the list follows them": (
        rf"{N} \+ \w+::words\(seats, inboxes\) \* size_of::<u64>\(\)"
    ),
    "words: {} in a line": r"const LINE: usize = if LOOM \{.*?\} else \{ (\d+) \}",
    "words: the newest is word {}": rf"fn newest\(self\).*?self\.words\[{N}\]",
    "words: the doorbell starts line 1": r"fn doorbell\(self\)[^}]*self\.words\[LINE\]",
    "words: a line for each seat, from line {}": rf"self\.words\[\({N} \+ index\) \* LINE\]",
    "words: a line for each inbox, from line {} + seats": (
        rf"self\.words\[\({N} \+ self\.seats \+ index\) \* LINE\.\.\]"
    ),
    "newest: ended if any bit of the mask {} is set": rf"fn has_ended.*?self\.0 & {N} != 0",
    "newest: the slot from bit {}, under the mask {}": rf"fn slot.*?self\.0 >> {N} & {N}\)",
    "newest: the count from bit {}": rf"fn sequence.*?self\.0 >> {N} ",
    "seat: the slot plus {}": rf"\.tenant \| \(\w+\.slot\(\) as u64 \+ {N}\)",
    "seat: the count of tenants above the mask {}": rf"\| {N}\)\.wrapping_add\(1\)",
    "inbox words: requests {}, answers {}, has memory {}": (
        rf"requests: &words\[{N}\], answers: &words\[{N}\], reserved: &words\[{N}\]"
    ),
    "areas: seats + {} slots": rf"fn slots\(seats: usize\) -> usize \{{ seats \+ {N} \}}",
    "areas: the slots follow the list, and the inboxes the slots": (
        r"slots = \w+::after\(start \+ text_bytes,.*?inboxes: \w+::after\(slots\.end,"
    ),
    "areas: each kind starts at a multiple of {}": (
        rf"let start = end\.checked_next_multiple_of\({N}\)\?; let end = start\.checked_add\(stride"
    ),
    "areas: below {} bytes they are spaced by a multiple of {}, and otherwise of {}": (
        rf"checked_next_multiple_of\(if bytes < {N} \{{ {N} \}} else \{{ {N} \}}\)"
    ),
    "areas: each tensor starts at a multiple of {}": (
        rf"let start = end\.checked_next_multiple_of\({N}\)\?; Some\(start\.\."
    ),
    "slot: starts with the count, the incarnation and the version, in {} bytes": (
        rf"\[\.\.{N}\] \}}; let \[sequence, incarnation, version\]: \[u64; 3\]"
    ),
    "slot: tensors from byte {}": rf"mut inbox_bytes\) = \({N},",
    "inbox: {} bytes for a message, and then a byte for each tensor": (
        rf"mut inbox_bytes\) = \(\w+, {N} \+ \w+\.len\(\)\)"
    ),
    "inbox: a message is JSON, after its length in {} bytes": (
        rf"\.split_at_mut\({N}\);[^}}]*serde_json::to_writer"
    ),
    "inbox: gradients are {}": r"let gradient_bytes = size_of::<(\w+)>",
    "inbox: at most {} keys": r"const MAX_KEYS: usize = (.*?);",
    "locks: the name at byte {}": rf"Self::Name => {N},",
    "locks: the publisher at byte {}": rf"Self::Publisher => {N},",
    "locks: seat i at byte {} + {} i": rf"Self::Seat\(\w+\) => {N} \+ {N} \*",
    "locks: inbox i at byte {} + {} i": rf"Self::Inbox\(\w+\) => {N} \+ {N} \*",
}

# What each type that is written as JSON holds.
JSON = {"Declared": "tensor", "ElementType": "dtype", "Request": "request", "Answer": "answer"}


def value(text: str, expression: str) -> str:
    """The number that `expression` stands for, or else the expression."""
    if constant := re.search(rf"const {re.escape(expression)}: \w+ = (.*?);", text):
        return value(text, constant[1])
    if number := re.fullmatch(r"(0x\w+|\d[\d_]*)(?: << (\d+))?", expression):
        return str(int(number[1], 0) << int(number[2] or 0))
    return expression


def keys(prefix: str, item: Item) -> Iterator[str]:
    style = item.arguments("serde").get("rename_all", '""').strip('"')
    for member in item.members:
        unknown = {*item.arguments("serde"), *member.arguments("serde")} - {"rename", "rename_all"}
        spellings = {
            "": member.name,
            "UPPERCASE": member.name.upper(),
            "snake_case": words(member.name, "_"),
        }
        if unknown or style not in spellings:
            sys.exit(f"cannot list the attributes of {item.name}'s {member.name}")
        name = member.arguments("serde").get("rename", spellings[style]).strip('"')
        yield f"{prefix} {name} {JSON.get(member.type, member.type)}".strip()
        yield from keys(f"{prefix} {name}", member)


def segment(folder: Path) -> Iterator[str]:
    text = " ".join(code(path.read_text()) for path in sorted(folder.rglob("*.rs")))
    for fact, pattern in FACTS.items():
        found = {match.groups() for match in re.finditer(pattern, text)}
        if len(found) != 1:
            sys.exit(f"{folder} has {len(found)} answers to {fact!r}: see {__file__}")
        yield fact.format(*(value(text, it) for it in found.pop()))
    for item in sorted(derived(text, {"Serialize"}), key=lambda it: JSON.get(it.name, "")):
        if item.name not in JSON:
            sys.exit(f"cannot tell what {item.name} holds: see {__file__}")
        yield from keys(f"JSON of {JSON[item.name]}:", item)
