"""The options that a target can be run with, and what else the search must know about it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace

from seqcheck.case import Case, Kind, Value
from seqcheck.downstream import Call
from seqcheck.errors import BadSetting, CannotCheck, unknown
from seqcheck.policy import Policy


@dataclass(frozen=True)
class Option:
    """A dimension of the search. The first choice is the default. A repeated one is likelier."""

    name: str
    choices: tuple[Value, ...]
    size: bool = False
    """Any positive number will do, and two such numbers are the same trigger."""
    open: bool = False
    """The user may fix a value that is not among the choices."""
    needs: Mapping[str, tuple[Value, ...]] = field(default_factory=dict)
    """The values that other options must have for this one to mean anything."""
    neutral: bool = False
    """It must change no meaning, so it is judged by comparison with a run without it."""
    unusual: bool = False
    """Only custom code would set it, so what it breaks is an unchecked precondition: a warning."""
    at_load: bool = False
    """It is read when the target is loaded, so one search cannot vary it."""

    @property
    def default(self) -> Value:
        return self.choices[0]

    def accepts(self, value: Value) -> bool:
        if self.size and type(value) is int:
            return value > 0 or value in self.choices
        return self.open or value in self.choices


def max_length(default: int | None = None, *, optional: bool = True) -> Option:
    """Limits that generated rows fall under, at and over."""
    no_limit = (None,) if optional and default else ()
    return Option("max_length", unique(default, 2, 3, 4, 5, 7, 8, 12, *no_limit), size=True)


def pad_to_multiple_of(default: int | None = None, *, step: int = 1) -> Option:
    multiples = (step * factor for factor in (2, 3, 4, 8))
    return Option("pad_to_multiple_of", unique(default, *multiples), size=True)


def flag(name: str, **needs: tuple[Value, ...]) -> Option:
    return Option(name, (False, True), needs=needs)


def unique(*values: Value) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(values))


TRUNCATION_MODE = Option("truncation_mode", ("keep_start", "keep_end"))
PAD_TOKEN_ID = Option("pad_token_id", (0, "eos", 7), size=True, neutral=True)
CONTAINER = Option("container", ("list", "numpy", "tensor"), neutral=True)
EXTRA_KEY = Option("extra_key", (False, True), neutral=True)
REUSED = Option("reused", (False, True), neutral=True)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A loaded target's description of itself, in one environment and layout."""

    options: tuple[Option, ...]
    kinds: tuple[Kind, ...] = ("sft",)
    groups: tuple[str, ...] = ("batch", "tokens", "contract")
    """The groups of rules, and the single rules, that concern it."""
    adds_eos: bool = False
    """It is given text, or rows that it must end itself."""
    max_examples: int = 250
    longest: int = 70_000
    """The longest row worth giving it."""
    fills: tuple[str, ...] = ()
    """Options whose product, for each rank that loads, is the tokens that a case must hold."""
    takes_datasets: bool = False
    """It is given a whole dataset, which unlike a batch may be empty."""
    slow: bool = False
    """A case costs far more to run than to draw."""
    empty_rows: bool = True
    """Rows with no tokens can reach it."""
    takes_turns: bool = False
    """Its ranks never talk to each other, so one process can play them in turn."""
    needs_ranks: bool = False
    """It needs torch.distributed, even on one rank."""
    needs_worker: bool = False
    """It sets global state, so it is kept out of the user's own process where it can be."""
    uses_device: bool = False
    """On one rank too, it runs on the GPU if it is given one."""
    samples: int = 0
    """It only deals examples out, so a case is up to this many, and their lengths do not matter."""
    fresh_ranks: bool = False
    """A case leaves global state behind, so each needs newly forked ranks."""
    calls: tuple[Call, ...] = ()
    """The calls that downstream code makes into its library."""
    avoid: tuple[int, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)
    stand_ins: tuple[str, ...] = ()

    def values(self, case: Case) -> dict[str, Value]:
        """Every option's value in the case, defaults included."""
        return {option.name: option.default for option in self.options} | case.options

    def normalise(self, case: Case) -> Case:
        """Drop the options that are at their default, or that nothing would read."""
        values, kept = self.values(case), {}
        for option in self.options:
            needed = all(values.get(name) in ok for name, ok in option.needs.items())
            if needed and values[option.name] != option.default:
                kept[option.name] = values[option.name]
            else:
                values[option.name] = option.default
        return replace(case, options=kept)

    def lacks(self, case: Case) -> str | None:
        """The first of a case's options that this target does not have."""
        options = {option.name: option for option in self.options}
        for name, value in case.options.items():
            if name not in options or not options[name].accepts(value):
                return spell({name: value})
        return None if case.kind in self.kinds else f"{case.kind} rows"

    def fix(self, settings: Mapping[str, Value]) -> tuple[dict[str, Value], dict[str, Value]]:
        """Split `--set` values into fixed options and declared policy."""
        options = {option.name: option for option in self.options}
        policies = [policy.name for policy in fields(Policy)]
        fixed, declared = {}, {}
        for name, value in settings.items():
            if name in options and options[name].accepts(value):
                fixed[name] = value
            elif name in options:
                option = options[name]
                allowed = [
                    json.dumps(c)
                    for c in option.choices
                    if not (option.size and c != 0 and type(c) is int)
                ]
                allowed += ["a whole number from 1 up"] * option.size
                raise BadSetting(f"Cannot set {spell({name: value})}. Use {' or '.join(allowed)}.")
            elif name in policies:
                declared[name] = value
            else:
                raise BadSetting(*unknown("option", name, {*options, *policies}).args)
        try:
            Policy().declaring(declared)
        except ValueError as error:
            raise CannotCheck(f"Cannot declare that policy: {error}.") from None
        return fixed, declared


def spell(options: Mapping[str, Value]) -> str:
    return ", ".join(f"{name}={value}" for name, value in options.items())


def parse_setting(text: str) -> tuple[str, Value]:
    """Read `KEY=VALUE`, where the value is spelt as in JSON, as in Python, or is a bare word."""
    name, equals, word = (part.strip() for part in text.partition("="))
    if not (name and equals and word):
        raise CannotCheck(f"Bad setting {text!r}. Write it as KEY=VALUE, such as max_length=8.")
    constants: dict[str, Value] = {"true": True, "false": False, "none": None, "null": None}
    if word.lower() in constants:
        return name, constants[word.lower()]
    for number in (int, float):
        try:
            return name, number(word)
        except ValueError:
            continue
    return name, word.strip("'\"")
