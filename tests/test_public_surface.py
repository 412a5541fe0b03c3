"""What users may depend on. A released line of public_surface.txt is never changed or removed."""

import inspect
import subprocess
import sys
from dataclasses import fields, is_dataclass
from pathlib import Path

import causes
import click

import seqcheck
from seqcheck.cli import seqcheck as command_line
from seqcheck.core import known_findings
from seqcheck.core.version import __version__
from seqcheck.matrix import definition
from seqcheck.rules.rule import RULES
from seqcheck.search.outcomes import LEFT_OUT
from seqcheck.targets import catalogue
from seqcheck.targets.target import KINDS

LISTED = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
MEMBERS = {
    "Guard": ("report", "remove"),
    "Layout": ("parse", "world_size", "coordinates", "group"),
    "Report": ("failures", "exit_code", "raise_for_failures", "save", "load"),
    "Result": ("is_finding",),
}
"""The documented methods and properties. A data class's fields are all public."""


def parameters(name, function):
    """One line each, so that adding an option changes no line that is there."""
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name.startswith("_"):
            continue
        how = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"position {place}"
        default = parameter.default
        plain = isinstance(default, str | int | float | tuple | None) and default != __version__
        optional = "" if default is parameter.empty else f" = {default!r}" if plain else " optional"
        yield f"{name}({parameter.name}) {how}{optional}"


def python_names():
    for module in (seqcheck, seqcheck.reference, seqcheck.strategies):
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            described = inspect.isfunction(value) or is_dataclass(value)
            yield from parameters(full, value) if described else [full]
            for member in MEMBERS.get(name, ()):
                found = getattr(value, member)
                yield from (
                    parameters(f"{full}.{member}", found)
                    if callable(found)
                    else [f"{full}.{member}"]
                )


def commands():
    for name in command_line.list_commands(None):
        command = command_line.get_command(None, name)
        yield f"command {name}"
        for parameter in command.params:
            words = (
                parameter.opts if isinstance(parameter, click.Option) else [parameter.name.upper()]
            )
            choices = [f" {choice}" for choice in getattr(parameter.type, "choices", ())]
            yield from (f"command {name} {word}{c}" for word in words for c in choices or [""])


def surface():
    stored = {
        "matrix cell": definition.Cell,
        "matrix finds": definition.Expected,
        "known": known_findings.Known,
    }
    return {
        *python_names(),
        *commands(),
        *(f"rule {rule}" for rule in RULES),
        *(f"cause {cause}" for cause in {*causes.of_rules(), *causes.of_crashes(), LEFT_OUT}),
        *(f"target {target}" for target in catalogue.built_ins()),
        *(f"kind {kind}" for kind in KINDS),
        *(f"{file} key {field.name}" for file, keys in stored.items() for field in fields(keys)),
    }


def test_nothing_public_has_gone():
    assert sorted(LISTED - surface()) == []


def test_nothing_becomes_public_by_accident():
    """To make something public, add its lines to the file."""
    assert sorted(surface() - LISTED) == []


def test_neither_seqcheck_nor_its_catalogue_loads_a_large_library():
    code = (
        "import sys, seqcheck; seqcheck.check, seqcheck.reference; "
        "from seqcheck.targets.catalogue import built_ins; built_ins(); "
        "print(sorted({'torch', 'transformers', 'hypothesis'} & sys.modules.keys()))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60) == "[]\n"
