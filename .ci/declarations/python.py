"""Lists a Python package without importing it: what each public module names in `__all__`.

A function's line has the parameters that a caller must give. Each optional one has a line of its
own, so that one more is an addition and no change.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

Function = ast.FunctionDef | ast.AsyncFunctionDef
# Decorators that change how a function is called.
CALLED_AS = ("property", "cached_property", "classmethod", "staticmethod", "contextmanager")


def is_public(name: str) -> bool:
    return not name.startswith("_")


def is_for_users(method: Function) -> bool:
    if method.name == "__init__":
        # No user can call one that takes a native handle.
        return "_native." not in ast.unparse(method.args)
    is_special = method.name.endswith("__") and method.name not in ("__post_init__", "__repr__")
    return is_special or is_public(method.name)


def statements(module: Path) -> list[ast.stmt]:
    return ast.parse(module.read_text("utf-8")).body


def assigned(node: ast.AST) -> list[ast.expr]:
    """The targets of an assignment, with tuples taken apart."""
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [it for each in targets for it in (each.elts if isinstance(each, ast.Tuple) else [each])]


def definition(module: Path, name: str) -> tuple[Path, ast.stmt]:
    """Where `name` is defined, through the package's own imports."""
    for node in reversed(statements(module)):
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    stem = module.parents[node.level - 1].joinpath(*node.module.split("."))
                    files = stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")
                    return definition(next(filter(Path.exists, files)), alias.name)
        elif getattr(node, "name", None) == name or name in map(ast.unparse, assigned(node)):
            return module, node
    sys.exit(f"{module}: cannot find {name}")


def default(module: Path, value: ast.expr) -> str:
    """A default, with the value of a constant in place of its name."""
    if isinstance(value, ast.Name) and value.id.isupper():
        home, node = definition(module, value.id)
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            return default(home, node.value)
    return ast.unparse(value)


def function(name: str, module: Path, node: Function) -> Iterator[str]:
    given = node.args
    decorators = [ast.unparse(it).rpartition(".")[2] for it in node.decorator_list]
    if "overload" in decorators:
        return
    if "setter" in decorators:
        yield f"{name} can be set"
        return
    positional = given.posonlyargs + given.args
    first_optional = len(positional) - len(given.defaults)
    keywords = list(zip(given.kwonlyargs, given.kw_defaults, strict=True))
    required = [ast.unparse(it) for it in positional[:first_optional]]
    if required_keywords := [ast.unparse(it) for it, value in keywords if value is None]:
        required += ["*", *required_keywords]
    marks = "".join(f" @{it}" for it in decorators if it in CALLED_AS)
    marks += " async" if isinstance(node, ast.AsyncFunctionDef) else ""
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    yield f"{name}({', '.join(required)}){result}{marks}"
    for at, value in enumerate(given.defaults, first_optional):
        yield f"{name} parameter {at}: {ast.unparse(positional[at])} = {default(module, value)}"
    for parameter, given_value in keywords:
        if given_value is not None:
            yield f"{name} keyword: {ast.unparse(parameter)} = {default(module, given_value)}"
    for stars, rest in ("*", given.vararg), ("**", given.kwarg):
        if rest and is_public(rest.arg):
            yield f"{name} takes {stars}{ast.unparse(rest)}"


def members(name: str, module: Path, node: ast.ClassDef) -> Iterator[str]:
    for base in map(ast.unparse, node.bases):
        if is_public(base):
            yield f"{name} derives from {base}"
        else:
            home, private = definition(module, base)
            assert isinstance(private, ast.ClassDef)
            yield from members(name, home, private)
    position: int | None = 0
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            field = ast.unparse(member)
            if field == "_: KW_ONLY":
                position = None
            elif is_public(ast.unparse(member.target)):
                yield f"{name} {'keyword' if position is None else f'field {position}'}: {field}"
                position = None if position is None else position + 1
        elif isinstance(member, ast.Assign):
            targets = map(ast.unparse, assigned(member))
            yield from (f"{name}.{it}: attribute" for it in targets if is_public(it))
        elif isinstance(member, Function) and is_for_users(member):
            yield from function(f"{name}.{member.name}", module, member)
    for inner in ast.walk(node):
        for target in assigned(inner):
            match target:
                case ast.Attribute(ast.Name("self"), attribute) if is_public(attribute):
                    yield f"{name}.{attribute}: attribute"


def exports(module: Path, prefix: str) -> Iterator[str]:
    _, names = definition(module, "__all__")
    assert isinstance(names, ast.Assign)
    for name in ast.literal_eval(names.value):
        home, node = definition(module, name)
        if isinstance(node, ast.ClassDef):
            yield f"{prefix}.{name}: class"
            yield from members(f"{prefix}.{name}", home, node)
        elif isinstance(node, Function):
            yield from function(f"{prefix}.{name}", home, node)
        else:
            yield f"{prefix}.{name}: attribute"


def package(folder: Path) -> list[str]:
    lines: set[str] = set()
    for module in folder.rglob("*.py"):
        parts = module.relative_to(folder.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if all(map(is_public, parts)):
            lines.update(exports(module, ".".join(parts)))
    return sorted(lines)
