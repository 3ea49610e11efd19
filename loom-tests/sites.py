"""Finds, in the library's source text, everything that a model should notice the loss of."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

STRONG = r"\b(?:Acquire|Release|AcqRel|SeqCst)\b"
GUARDS = r"compare_exchange|compare_exchange_weak|compare_and_swap|fetch_update|try_update"
CALL = re.compile(rf"(?:(?<=\.)(?:{GUARDS}|load|store|swap|fetch_\w+)|\bfence)(?=\()")
ORDERING = re.compile(r"(?:\w+::)*(Relaxed|Acquire|Release|AcqRel|SeqCst)")
# Comments, strings, imports, and the unit tests at the end of a file.
NOT_CODE = re.compile(
    r"""//[^\n]*|'\\?"'|"(?:\\.|[^"\\])*"|^ *(?:pub\S* )?use [^;]*;"""
    r"|^#\[cfg\(all\(test[^\n]*\nmod tests \{.*",
    re.DOTALL | re.MULTILINE,
)
# The two backends, which stand for other crates' code.
SKIPPED = {"src/sync/model.rs", "src/sync/real.rs", "src/sync/weaken.rs"}
STRENGTHS = {
    "Relaxed": [],
    "Acquire": ["acquire"],
    "Release": ["release"],
    "AcqRel": ["acquire", "release"],
    "SeqCst": ["seqcst"],
}


@dataclass(frozen=True)
class Mutant:
    """One call that has lost one strength. The name outlasts changes to other functions."""

    name: str
    site: str
    strength: str


def arguments(code: str, opening: int) -> Iterator[tuple[int, str]]:
    """Each argument of the call whose parenthesis is at `opening`, with where it ends."""
    depth, start = 0, opening + 1
    for at in range(opening, len(code)):
        depth += (code[at] in "([{") - (code[at] in ")]}")
        if depth == 0 or (depth == 1 and code[at] == ","):
            yield at, code[start:at].strip()
            start = at + 1
        if depth == 0:
            return


def mutants_of(file: str, text: str) -> Iterator[Mutant]:
    """Refuses a strong ordering that is not written out as the argument of a known call."""
    code = NOT_CODE.sub(lambda match: re.sub(r"[^\n]", " ", match[0]), text)
    unclaimed = {match.end() for match in re.finditer(STRONG, code)}
    seen: Counter[str] = Counter()
    for call in CALL.finditer(code):
        orderings = []
        for end, argument in arguments(code, call.end()):
            if ordering := ORDERING.fullmatch(argument):
                orderings.append(ordering[1])
                unclaimed.discard(len(code[:end].rstrip()))
        strengths = list(STRENGTHS[orderings[0]]) if orderings else []
        strengths += ["failure" for it in orderings[1:] if it != "Relaxed"]
        strengths += ["guard"] if re.fullmatch(GUARDS, call[0]) else []
        before = code[: call.start()]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        for strength in strengths:
            function = re.findall(r"\bfn (\w+)", before)[-1]
            name = f"{file.removeprefix('src/')} {function} {strength}"
            seen[name] += 1
            name += f" {seen[name]}" if seen[name] > 1 else ""
            yield Mutant(name, f"{file}:{line}:{column}", strength)
    if unclaimed:
        line = code.count("\n", 0, min(unclaimed)) + 1
        raise SystemExit(f"{file}:{line}: this ordering is not the argument of an atomic call")


def mutants(root: Path) -> list[Mutant]:
    """All of the library's, in the order of the source."""
    files = sorted(path.relative_to(root).as_posix() for path in root.glob("src/**/*.rs"))
    files = [file for file in files if file not in SKIPPED and not file.endswith("/tests.rs")]
    return [mutant for file in files for mutant in mutants_of(file, (root / file).read_text())]
