"""The options that a target can be run with."""

import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from inspect import get_annotations
from typing import Any, Self

from seqcheck.core.case import Value, Values
from seqcheck.core.errors import CannotCheck


@dataclass(frozen=True)
class Option:
    """A dimension of the search. The first choice is the default. A repeated one is likelier."""

    name: str
    choices: tuple[Value, ...]
    size: bool = False
    """Any positive number is accepted, and triggers that differ only in the number are one."""
    open: bool = False
    """The user may fix a value that is not among the choices."""
    needs: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The values that other options must have for this one to mean anything."""
    neutral: bool = False
    """The option must not change what is trained, so a run is compared with one without it."""
    unusual: bool = False
    """Only custom code would set the option, so a violation under it is only a warning."""
    slow: bool = False
    """Any value but its default makes a case several times slower."""
    alike: bool = False
    """The non-default values are variants of one thing, so triggers that differ in them are one."""
    crossed_with: tuple[str, ...] = ()
    """If given, only these options' values are paired with this option's."""
    at_load: bool = False
    """The option is read when the target is loaded, so one search cannot vary it."""

    @property
    def default(self) -> Value:
        return self.choices[0]

    @property
    def is_rare(self) -> bool:
        """True if other values are seldom drawn: they are slow, or the default weighs 4 or more."""
        return self.slow or self.choices.count(self.default) >= 4

    def accepts(self, value: Value) -> bool:
        """True if the user may fix the option at this value."""
        if self.size and type(value) is int:
            return value > 0 or value in self.choices
        return self.open or value in self.choices


def max_length(default: int | None = None, *, optional: bool = True) -> Option:
    """Return the `max_length` option, with limits that generated rows fall under, at and over."""
    no_limit = (None,) if optional and default else ()
    return Option("max_length", unique(default, 2, 3, 4, 5, 7, 8, 12, *no_limit), size=True)


def pad_to_multiple_of(default: int | None = None, *, step: int = 1) -> Option:
    multiples = (step * factor for factor in (2, 3, 4, 8))
    return Option("pad_to_multiple_of", unique(default, *multiples), size=True)


def flag(name: str, **needs: tuple[Value, ...]) -> Option:
    return Option(name, (False, True), needs=needs)


def unique(*values: Value) -> tuple[Value, ...]:
    """Return each value once, in order."""
    return tuple(dict.fromkeys(values))


TRUNCATION_MODE = Option("truncation_mode", ("keep_start", "keep_end"))
PAD_TOKEN_ID = Option("pad_token_id", (0, "eos", 7), size=True, neutral=True)
CONTAINER = Option("container", ("list", "numpy", "tensor"), neutral=True)
EXTRA_KEY = Option("extra_key", (False, True), neutral=True)
REUSED = Option("reused", (False, True), neutral=True)
ONE_MICRO_BATCH = Option("one_micro_batch", (False, True), neutral=True)
"""Each optimizer step takes its rows in one batch, in place of accumulating over several."""


def option(*choices: Value, **traits: Any) -> Any:
    """Return a field of an `Options` class. The traits are the fields of `Option`."""
    return like(Option("", choices, **traits))


def like(shared: Option, **changes: Any) -> Any:
    """Return a field of an `Options` class that copies another option, with these changes."""
    changed = replace(shared, **changes)
    return field(default=changed.default, metadata={Option: changed})


@dataclass(frozen=True, kw_only=True)
class Options:
    """A target's options as typed fields. An instance holds their values in one case.

    >>> @dataclass(frozen=True, kw_only=True)
    ... class PackOptions(Options):
    ...     strategy: str = option("bfd", "wrapped")
    ...     streaming: bool = option(False, True)
    >>> [(o.name, o.choices) for o in PackOptions.offered(strategy=("wrapped",))]
    [('strategy', ('wrapped',)), ('streaming', (False, True))]
    """

    @classmethod
    def offered(cls, **changes: Option | tuple[Value, ...] | bool) -> tuple[Option, ...]:
        """Return the options to search, those of a subclass first.

        Each change says what this release, layout or device has: another `Option`, a tuple of other
        choices, or a bool for whether it has the option at all.
        """
        declared = {f.name: f.metadata[Option] for f in fields(cls)}
        if strange := changes.keys() - declared.keys():
            raise TypeError(f"{cls.__name__} has no option {strange.pop()}")
        order = [name for base in cls.__mro__ for name in get_annotations(base)]
        found = []
        for name in dict.fromkeys(name for name in order if name in declared):
            change = changes.get(name, True)
            if isinstance(change, tuple):
                found.append(replace(declared[name], name=name, choices=change))
            elif change:
                found.append(replace(declared[name] if change is True else change, name=name))
        # `TargetSpec.normalise` reads them in order, so each comes after those that it needs.
        ordered: dict[str, Option] = {}
        absent = declared.keys() - {each.name for each in found}

        def add(each: Option) -> None:
            for other in found:
                if other.name in each.needs and other.name not in ordered:
                    add(other)
            # A need that an absent option's default always meets is dropped.
            needs = {
                name: allowed
                for name, allowed in each.needs.items()
                if name not in absent or declared[name].default not in allowed
            }
            ordered.setdefault(each.name, replace(each, needs=needs))

        for each in found:
            add(each)
        return tuple(ordered.values())

    @classmethod
    def of(cls, values: Values) -> Self:
        """Build the options from `TargetSpec.values`. One that is not offered keeps its default."""
        return cls(**{f.name: values[f.name] for f in fields(cls) if f.name in values})


def spell(options: Mapping[str, Value]) -> str:
    """Return options as text, such as `packing=True, max_length=8`."""
    return ", ".join(f"{name}={value}" for name, value in options.items())


def parse_setting(text: str) -> tuple[str, Value]:
    """Read `KEY=VALUE`, where the value is spelt as in JSON, as in Python, or is a bare word."""
    name, equals, word = (part.strip() for part in text.partition("="))
    if not (name and equals and word):
        raise CannotCheck(f"Bad setting {text!r}. Write it as KEY=VALUE, such as max_length=8.")
    constants: Values = {"true": True, "false": False, "none": None, "null": None}
    if word.lower() in constants:
        return name, constants[word.lower()]
    for number in (int, float):
        with suppress(ValueError):
            return name, number(word)
    return name, word.strip("'\"")


def split_command(line: str, taker: str) -> list[str]:
    """Return the words of a command that was given to `taker` as one line."""
    try:
        return shlex.split(line)
    except ValueError as error:
        raise CannotCheck(f"Cannot read the command of {taker}: {error}.") from None
