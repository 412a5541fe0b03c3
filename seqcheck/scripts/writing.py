"""Writes a script from the template of its target and the macro of its rule."""

import ast
import re
import textwrap
from functools import cache
from itertools import groupby
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from packaging.version import Version

from seqcheck.report.overview import visible

WIDTH = 92
_IMPORTS = (
    (
        "builtins", "copy", "inspect", "json", "linecache", "os", "sys", "tempfile", "typing",
        "from collections import Counter", "from datetime import timedelta",
        "from importlib.util import find_spec", "from types import SimpleNamespace",
        "from unittest.mock import MagicMock",
    ),
    (
        "accelerate", "datasets", "deepspeed", "numpy as np", "tokenizers", "torch",
        "torch.distributed as dist", "transformers", "trl", "from PIL import Image",
    ),
)  # fmt: skip
"""A script gets those whose names it uses."""


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("seqcheck.scripts"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters.update(
        py=literal,
        keywords=keywords,
        merged=lambda values, more: values | more,
        only=lambda values, *names: {name: values[name] for name in names},
    )
    return templates


def script(template: str, summary: str, versions: dict[str, str], **facts: Any) -> str:
    """A report's values reach the code only as literals, and its text only as the docstring."""

    def since(library: str, release: str) -> bool:
        return Version(Version(versions[library]).base_version) >= Version(release)

    body = _templates().get_template(f"{template}.py.jinja").render(since=since, **facts)
    used = {node.id for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)}
    imports = [
        "\n".join(
            line if line.startswith("from ") else f"import {line}"
            for line in group
            if line.split()[-1] in used
        )
        for group in _IMPORTS
    ]
    releases = ", ".join(f"{name} {version}" for name, version in versions.items())
    paragraphs = (summary, f"Seen on CPU with {releases}. This script fails while that lasts.")
    text = "\n\n".join(textwrap.fill(visible(paragraph), WIDTH) for paragraph in paragraphs)
    docstring = '"""' + text.replace("\\", "\\\\").replace('"', "'") + '\n"""'
    code = "\n\n".join(filter(None, [docstring, *imports, body.strip()]))
    return _spaced(code)


def _spaced(code: str) -> str:
    """Two blank lines around each top-level definition, and never more than one elsewhere."""
    lines = re.sub(r"\n{3,}", "\n\n", re.sub(r"(?m) +$", "", code)).split("\n")
    edges = {
        edge
        for node in ast.parse("\n".join(lines)).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        for edge in (node.lineno - 2, node.end_lineno)
    }
    return "".join(line + "\n" * (1 + (at in edges and not line)) for at, line in enumerate(lines))


class Code(str):
    """An expression of ours, among literals."""


def literal(value: Any, room: int = WIDTH - 16) -> str:
    """Python source for plain data: on one line if it fits, and with long runs of ids folded."""
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        return f'"{repr(value)[1:-1]}"' if '"' not in value else repr(value)
    if isinstance(value, dict):
        parts = [f"{literal(key)}: {literal(item, room - 4)}" for key, item in value.items()]
        return _bracketed("{", parts, "}", room)
    if isinstance(value, tuple):
        return _bracketed("(", [literal(item, room - 4) for item in value], ")", room)
    if isinstance(value, list):
        numbers = all(type(item) is int for item in value)
        parts = _folded(value) if numbers else [literal(item, room - 4) for item in value]
        return _bracketed("[", parts, "]", room)
    return repr(value)


def keywords(arguments: dict[str, Any]) -> str:
    """The arguments of a call, with its parentheses."""
    parts = [f"{name}={literal(value)}" for name, value in arguments.items()]
    return _bracketed("(", parts, ")", WIDTH - 40)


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
