"""Lays a script out: its docstring, its pasted functions, its calls and their literal arguments."""

import ast
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from seqcheck.core.errors import Unsupported
from seqcheck.core.explain import visible
from seqcheck.core.observation import Recipe
from seqcheck.scripts.pasting import Name, Paster, import_block

WIDTH = 96


class Code(str):
    """Source that `literal` writes as it is, without quotes."""


@dataclass(frozen=True)
class PastedCall:
    """A call of a function that is to be pasted."""

    function: Name
    positional: tuple[Any, ...]
    keywords: dict[str, Any]


def call(function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> PastedCall:
    return PastedCall(Name(function.__module__, function.__name__), positional, keywords)


def script(
    summary: str,
    versions: dict[str, str],
    setup: Sequence[Recipe],
    variables: dict[str, Any],
    last_lines: str,
) -> str:
    """Return a script's text: the setup, an assignment for each variable, and `last_lines`.

    A report's values reach the code only as literals, and its text only as the docstring.
    """
    paster = Paster(reserved=(*variables, "expected", "due"))
    blocks = []
    for step in setup:
        first = PastedCall(Name(step.module, step.name), (), step.arguments)
        blocks += [*paster.paste(first.function), literal(first)]
    blocks += paster.paste(*_functions(list(variables.values())))
    blocks += [f"{name} = {literal(value)}" for name, value in variables.items()]
    blocks.insert(0, import_block(paster.standard_imports))
    releases = ", ".join(f"{name} {version}" for name, version in versions.items())
    paragraphs = (summary, f"Seen on CPU with {releases}. This script fails while that lasts.")
    text = "\n\n".join(textwrap.fill(visible(paragraph), WIDTH) for paragraph in paragraphs)
    docstring = '"""' + text.replace("\\", "\\\\").replace('"', "'") + '\n"""'
    return _joined([block.strip() for block in (docstring, *blocks, last_lines) if block])


def _functions(value: Any) -> list[Name]:
    """Return the functions that a value calls or names."""
    if isinstance(value, Name):
        return [value]
    if isinstance(value, PastedCall):
        return [*_functions([*value.positional, *value.keywords.values()]), value.function]
    return [name for item in value for name in _functions(item)] if type(value) is list else []


def _joined(blocks: list[str]) -> str:
    """Join blocks, with two blank lines around a function or class, and one after imports."""
    text = ""
    gap = 0
    for block in blocks:
        node = ast.parse(block).body[0]
        wanted = 2 if isinstance(node, ast.FunctionDef | ast.ClassDef) else 0
        if not text or isinstance(node, ast.Import | ast.ImportFrom):
            wanted = 1
        text += "\n" * max(gap, wanted) + block + "\n"
        gap = wanted
    return text.lstrip()


def literal(value: Any, room: int = WIDTH - 8) -> str:
    """Return source for plain data or a call: on one line if it fits, with runs of ids folded."""

    def inner(item: Any) -> str:
        return literal(item, room - 4)

    match value.tolist() if hasattr(value, "tolist") else value:
        case Code():
            return str(value)
        case Name(_, name):
            return str(name)
        case PastedCall(function, positional, keywords):
            parts = [*map(inner, positional), *(f"{k}={inner(v)}" for k, v in keywords.items())]
            return _bracketed(f"{inner(function)}(", parts, ")", room)
        case str(text):
            return f'"{repr(text)[1:-1]}"' if '"' not in text else repr(text)
        case dict(items):
            return _bracketed("{", [f"{inner(k)}: {inner(v)}" for k, v in items.items()], "}", room)
        case tuple([item]):
            return f"({inner(item)},)"
        case tuple(items):
            return _bracketed("(", list(map(inner, items)), ")", room)
        case list(items):
            numbers = all(type(item) is int for item in items)
            return _bracketed("[", _folded(items) if numbers else [*map(inner, items)], "]", room)
        case (None | bool() | int() | float()) as number:
            return repr(number)
    raise Unsupported(f"Its recipe is given a {type(value).__name__}, which is not plain data.")


def _folded(numbers: list[int]) -> list[str]:
    parts: list[str] = []
    for _, rising in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in rising]
        parts += [f"*range({run[0]}, {run[-1] + 1})"] if len(run) > 10 else map(str, run)
    runs = [(part, len(list(same))) for part, same in groupby(parts)]
    return [text for part, n in runs for text in ([f"*[{part}] * {n}"] if n > 10 else [part] * n)]


def _bracketed(opening: str, parts: list[str], closing: str, room: int) -> str:
    line = opening + ", ".join(parts) + closing
    if len(line) <= room and "\n" not in line:
        return line
    lines: list[str] = []
    for part in parts:
        # Short items share a line.
        if (
            lines
            and len(part) < 34
            and len(lines[-1]) + len(part) < WIDTH - 12
            and "\n" not in part
        ):
            lines[-1] += f" {part},"
        else:
            lines.append(f"{part},")
    return "\n".join([opening, textwrap.indent("\n".join(lines), "    "), closing])
