"""Lays a script out: its docstring, its pasted functions, its calls and their literal arguments."""

import re
import textwrap
from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any, NamedTuple

from seqcheck.core.errors import Unsupported
from seqcheck.core.explain import visible
from seqcheck.core.observation import Recipe
from seqcheck.scripts.pasting import Name, Paster, import_block

WIDTH = 96
_MANY_BLOCKS = 100
_START = "# The reproduction"


class Code(str):
    """Source that `literal` writes as it is, without quotes."""


class PastedCall(NamedTuple):
    """A call of a function that is to be pasted."""

    function: Name
    positional: tuple[Any, ...]
    keywords: dict[str, Any]


def call(function: Callable[..., Any], /, *positional: Any, **keywords: Any) -> PastedCall:
    return PastedCall(Name(function.__module__, function.__name__), positional, keywords)


def script(
    summary: str,
    versions: dict[str, str],
    setup: Iterable[Recipe],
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
    if len(blocks) > _MANY_BLOCKS:
        summary += f' Read from the line "{_START}": what comes before it pretends a GPU.'
        blocks.append(_START)
    blocks += paster.paste(*_functions(list(variables.values())))
    blocks += [f"{name} = {literal(value)}" for name, value in variables.items()]
    blocks.insert(0, import_block(paster.standard_imports))
    releases = ", ".join(f"{name} {version}" for name, version in versions.items())
    paragraphs = (summary, f"Seen on CPU with {releases}. This script fails while that lasts.")
    text = "\n\n".join(textwrap.fill(visible(paragraph), WIDTH) for paragraph in paragraphs)
    docstring = '"""' + text.replace("\\", "\\\\").replace('"', "'") + '\n"""'
    # Two modules may spell out the same type alias, and one copy of it is enough.
    unique = filter(None, dict.fromkeys([docstring, *blocks, last_lines]))
    return re.sub(r"\n{4,}", "\n\n\n", "\n".join(map(_spaced, unique))) + "\n"


def _functions(value: Any) -> list[Name]:
    """Return the functions that a value calls or names."""
    if isinstance(value, Name):
        return [value]
    if isinstance(value, PastedCall):
        return [*_functions([*value.positional, *value.keywords.values()]), value.function]
    return [name for item in value for name in _functions(item)] if type(value) is list else []


def _spaced(block: str) -> str:
    """Return the block with blank lines around it, if it is a function, a class or imports."""
    if block.startswith(("def ", "class ", "@")):
        return f"\n\n{block}\n\n"
    return f"\n{block}\n" if block.startswith(("import ", "from ")) else block


def literal(value: Any, room: int = WIDTH - 8) -> str:
    """Return source for plain data or a call: on one line if it fits, with runs of ids folded."""

    def inner(item: Any) -> str:
        return literal(item, room - 4)

    match value.tolist() if hasattr(value, "tolist") else value:
        case Code(source) | Name(_, source):
            return str(source)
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
    """Return the items of a list, with each long run as a `range` or a repetition."""
    parts: list[str] = []
    for _, rising in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        run = [number for _, number in rising]
        parts += [f"*range({run[0]}, {run[-1] + 1})"] if len(run) > 10 else map(str, run)
    runs = [(part, len(list(same))) for part, same in groupby(parts)]
    return [text for part, n in runs for text in ([f"*[{part}] * {n}"] if n > 10 else [part] * n)]


def _bracketed(opening: str, parts: list[str], closing: str, room: int) -> str:
    """Join the parts between brackets. If that takes several lines, short parts share a line."""
    line = opening + ", ".join(parts) + closing
    if len(line) <= room and "\n" not in line:
        return line
    lines: list[str] = []
    for part in parts:
        is_short = len(part) < 34 and "\n" not in part
        if is_short and lines and len(lines[-1] + part) < WIDTH - 12:
            lines[-1] += f" {part},"
        else:
            lines.append(f"{part},")
    return "\n".join([opening, textwrap.indent("\n".join(lines), "    "), closing])
