"""Reading and writing the files that users keep: reports, known findings and matrices."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, cast

from seqcheck.core import secrets
from seqcheck.core.errors import CannotCheck

T = TypeVar("T")
PathLike = str | os.PathLike[str]

SCHEMA = 1
MOST_BYTES = {"JSON": 500_000_000, "TOML": 10_000_000, "YAML": 200_000}
DEEPEST = 100
MOST_YAML_VALUES = 200_000
STRICT = {"extra": "forbid"}
_UNION_MEMBERS = ("str", "int", "float", "bool")
_DEEP_TOML_KEY = re.compile(
    rf"""(?:\.[ \t]*+(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+){{{DEEPEST}}}"""
)


def read_json(path: PathLike, what: str) -> dict[str, Any]:
    return _read(path, what, json.loads, "JSON")


def read_toml(path: PathLike, what: str) -> dict[str, Any]:
    def parse(text: str) -> Any:
        if _DEEP_TOML_KEY.search(text):
            raise RecursionError  # tomllib would take quadratic time and memory on that key.
        return tomllib.loads(text)

    return _read(path, what, parse, "TOML")


def read_yaml(path: PathLike, what: str) -> dict[str, Any]:
    """Read a YAML file of plain data. A tag that would build a Python object is refused."""
    import yaml

    def parse(text: str) -> Any:
        try:
            # Aliases can make a short file stand for billions of values, or for an endless one.
            nodes = [yaml.compose(text, yaml.SafeLoader)]
            for node in nodes:
                if isinstance(node, yaml.CollectionNode):
                    mapping = isinstance(node, yaml.MappingNode)
                    nodes += chain(*node.value) if mapping else node.value
                if len(nodes) > MOST_YAML_VALUES:
                    raise CannotCheck(
                        f"The aliases in {path} pass the limit of {MOST_YAML_VALUES:,} values."
                    )
            return yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise ValueError(
                " ".join(str(error).replace('in "<unicode string>", ', "").split())
            ) from None

    return _read(path, what, parse, "YAML")


def _bytes_of(path: PathLike, what: str, most: int) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.path.getsize(path)
            # A pipe has no size, so it is read as far as the limit.
            if size <= most and len(raw := file.read(size or most + 1)) <= most:
                return raw
    except OSError as error:
        raise CannotCheck(f"Cannot read the {what} {path}: {error.strerror}.") from None
    raise CannotCheck(f"The {what} {path} is longer than the limit of {most:,} bytes.")


def _is_too_deep(data: Any) -> bool:
    level: Iterable[Any] = [data]
    for _ in range(DEEPEST + 1):
        containers = [value for value in level if isinstance(value, dict | list)]
        level = (v for c in containers for v in (c.values() if isinstance(c, dict) else c))
    return bool(containers)


def _read(path: PathLike, what: str, parse: Callable[[str], Any], language: str) -> dict[str, Any]:
    """Parse a file within the limits of size and depth. `what` names its kind in any error."""
    raw = _bytes_of(path, what, MOST_BYTES[language])
    try:
        # PowerShell redirects into UTF-16, and Notepad puts a byte-order mark before UTF-8.
        text = raw.decode(json.detect_encoding(raw))
        data = parse(text)
        if _is_too_deep(data):
            raise RecursionError
    except RecursionError:
        raise CannotCheck(
            f"The {what} {path} is nested deeper than the limit of {DEEPEST} levels."
        ) from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise CannotCheck(f"Line {line} of {path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise CannotCheck(
            f"The {what} {path} is not valid {language}, or was cut short: {error}."
        ) from None
    if language != "JSON":  # TOML and YAML files are configs, which may hold secrets.
        secrets.remember_text(text)
    if not isinstance(data, dict):
        raise CannotCheck(f"The {what} {path} holds no {language} object of keys and values.")
    schema = data.get("schema", SCHEMA)
    if isinstance(schema, int) and schema > SCHEMA:
        raise CannotCheck(
            f"The {what} {path} has schema {schema}, and this seqcheck reads up to {SCHEMA}. "
            "Upgrade seqcheck."
        )
    return data


def validate(kind: type[T], data: Any, where: str) -> T:
    """Build `kind` from parsed data, or say which entries are wrong."""
    from pydantic import ValidationError

    adapter = _adapter(cast(type, kind))
    try:
        return cast(T, adapter.validate_python(data))
    except ValidationError as error:
        # A value that fits no member of a union is one problem, whatever each member says.
        problems = {}
        for problem in error.errors():
            parts = [str(part) for part in problem["loc"]]
            place = ".".join(p for p in parts if p not in _UNION_MEMBERS and "[" not in p)
            problems[place] = _describe(problem, adapter)
        lines = [f"{place}: {text}" if place else text for place, text in problems.items()]
        raise CannotCheck(f"{where} is not valid. {'; '.join(lines[:3])}.") from None


@cache
def _adapter(kind: type) -> Any:
    """Return the validator of a type. Building one takes longer than reading most files."""
    # Imported here, so that a check that reads no file does not wait for pydantic.
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _describe(problem: Any, adapter: Any) -> str:
    """Return one of pydantic's errors in the words of the file's format."""
    if problem["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        schema = adapter.json_schema()
        tables = (schema, *schema.get("$defs", {}).values())
        keys = [key for table in tables for key in table.get("properties", ())]
        near = get_close_matches(str(problem["loc"][-1]), keys, n=1)
        return f"unknown key (did you mean {near[0]!r}?)" if near else "unknown key"
    if problem["type"] == "tuple_type":
        return (
            "must be a list of tables" if isinstance(problem["input"], dict) else "must be a list"
        )
    return str(problem["msg"]).removeprefix("Value error, ")


def plain(value: Any) -> Any:
    """Return dataclasses as JSON values.

    A class with `to_json` chooses its own form. An object that is `private` loses the user's text.
    """
    if value is None or type(value) in (str, int, bool, float):  # Most are, in a large report.
        return value
    if hasattr(value, "to_json"):
        return value.to_json()
    if getattr(value, "private", False):
        value = value.without_text()
    if is_dataclass(value):
        value = {f.name: getattr(value, f.name) for f in fields(value) if f.name != "private"}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def stored(value: Any) -> Any:
    """Return the JSON values that may be written of a report or a known-findings file."""
    return secrets.masked(plain(value))


def check_writable(path: PathLike) -> None:
    """Raise if the path cannot be written. Call it before the work, so that none is wasted."""
    path = Path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir():
        raise CannotCheck(f"Cannot write {path}: it is a folder. Name a file.")
    if not folder.is_dir() or not os.access(path if path.exists() else folder, os.W_OK):
        raise CannotCheck(f"Cannot write {path}: {folder} is not a writable folder.")


def write_json(path: PathLike, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: PathLike, text: str) -> None:
    """Write the whole file or leave the old one as it was."""
    path = Path(path)
    try:
        if path.exists() and not path.is_file():
            path.write_text(text, encoding="utf-8")  # A pipe or a device cannot be replaced.
            return
        final = path.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".{final.name}.{os.getpid()}.partial")
        try:
            partial.write_text(text, encoding="utf-8")
            partial.replace(final)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise CannotCheck(f"Cannot write {path}: {error.strerror}.") from None
