"""Lists the commands that clap derives: each flag with its values and default, and its choices."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from .rust import Item, code, derived, words

TRAITS = {"Parser", "Args", "ValueEnum"}
# These would make a listing wrong if they were passed over.
UNKNOWN = {"rename_all", "subcommand", "default_values", "default_values_t", "id"}
# These are listed as they are written.
VERBATIM = ("alias", "aliases", "visible_alias", "env", "global", "required", "value_delimiter")


class Commands:
    """The types of some files. A type's name means the one in the same file, or the only one."""

    def __init__(self, paths: list[Path]) -> None:
        self.sources = {path: code(path.read_text()) for path in paths}
        self.types = [
            (path, it) for path, text in self.sources.items() for it in derived(text, TRAITS)
        ]

    def lines(self) -> Iterator[str]:
        for path, item in self.types:
            if "Parser" in item.arguments("derive"):
                settings = item.arguments("command")
                if "name" not in settings:
                    sys.exit(f"{path}: give {item.name} a #[command(name)], or derive Args")
                name = settings["name"].strip('"')
                yield name
                if "version" in settings:
                    yield f"{name} --version"
                yield from self.command(name, path, item)

    def find(self, path: Path, type: str) -> tuple[Path, Item] | None:
        name = re.findall(r"\w+", type)[-1]
        found = [it for it in self.types if it[1].name == name]
        found = [it for it in found if it[0] == path] or found
        if len(found) > 1:
            sys.exit(f"{path}: cannot tell which {name} is meant")
        return found[0] if found else None

    def nested(self, command: str, path: Path, type: str) -> Iterator[str]:
        found = self.find(path, type) or sys.exit(f"{path}: cannot find {type}")
        return self.command(command, *found)

    def command(self, command: str, path: Path, item: Item) -> Iterator[str]:
        positionals = 0
        for member in item.members:
            settings, flag = member.arguments("command"), member.arguments("arg")
            unknown = UNKNOWN & {*item.arguments("command"), *settings, *flag}
            if unknown or "clap" in member.attributes:
                sys.exit(f"{path}: cannot list the attributes of {item.name}'s {member.name}")
            if "skip" in flag or "skip" in settings:
                continue
            if "flatten" in settings:
                yield from self.nested(command, path, member.type)
            else:
                name = words(member.name, "-")
                if "long" in flag:
                    name = "--" + (flag["long"].strip('"') or name)
                elif "short" not in flag:
                    name, positionals = f"argument {positionals}:", positionals + 1
                yield from (f"{command} {name} {it}" for it in self.flag(path, member))

    def flag(self, path: Path, field: Item) -> Iterator[str]:
        flag = field.arguments("arg")
        given = flag.get("value_names") or flag.get("value_name") or f'"{field.name.upper()}"'
        values = " ".join(f"<{it}>" for it in re.findall(r'"(.*?)"', given))
        if flag.get("num_args", "").startswith("0"):
            values = f"[{values}]"
        if default := flag.get("default_value") or flag.get("default_value_t"):
            yield f"{values} = {self.value(path, default)}"
        elif field.type == "bool":
            yield "= false"
        else:
            yield values if field.type.startswith(("Option<", "Vec<")) else f"{values} required"
        if "short" in flag:
            yield "short -" + (flag["short"].strip("'") or field.name[0])
        yield from (f"{key} {flag[key]}".strip() for key in VERBATIM if key in flag)
        found = self.find(path, field.type)
        if found and "ValueEnum" in found[1].arguments("derive"):
            if UNKNOWN & found[1].arguments("value").keys():
                sys.exit(f"{found[0]}: cannot list the attributes of {found[1].name}")
            yield from map(choice, found[1].members)

    def value(self, path: Path, expression: str) -> str:
        """A default, if it is a literal, a choice, or a constant of the same file."""
        if re.fullmatch(r'".*"|true|false', expression):
            return expression.strip('"')
        if re.fullmatch(r"-?\d[\d_.e-]*", expression):
            return expression.replace("_", "")
        if constant := re.search(
            rf"const {re.escape(expression)}: .*? = (.*?);", self.sources[path]
        ):
            return self.value(path, constant[1])
        type, _, variant = expression.rpartition("::")
        if type and (found := self.find(path, type)):
            for member in found[1].members:
                if member.name == variant:
                    return choice(member)
        sys.exit(f"{path}: cannot list the default {expression}")


def choice(variant: Item) -> str:
    return variant.arguments("value").get("name", words(variant.name, "-")).strip('"')


def flags(paths: list[Path]) -> list[str]:
    return sorted(Commands(paths).lines())
