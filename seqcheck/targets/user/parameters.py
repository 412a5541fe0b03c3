"""Reads a callable's signature: which of its parameters seqcheck fills, and with what values."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from enum import Enum
from inspect import Parameter
from typing import Any, Self

from seqcheck.core import options
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.observation import Crash
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.targets.config_fields import UNSET
from seqcheck.targets.target import Target
from seqcheck.trace.vocabulary import EOS, OTHER_EOS

OF_COLLATORS = {
    "pad_token_id": r"pad(ding)?_((token_)?(id|idx|index|value)|token)",
    "eos_token_id": r"(eos|eod|eot)(_token)?(_id|_idx|_index)?|end_(token_)?id",
    "tokenizer": r"processing_class|tok",
    "max_length": r"(model_|allowed_)?max_?(seq|sequence|model|context|total)?_?(len|length)"
    r"|cutoff(_len)?|(seq|sequence|context|ctx)_?(len|length)",
    "truncation_mode": r"truncation_side",
    "pad_to_multiple_of": r"pad(ding)?_(to_)?multiple(_of)?|multiple_of",
    "padding_side": r"pad_(side|direction)",
    "ignore_index": r"ignore_(idx|id|label)|label_pad_(token_)?id",
}
"""The parameters that seqcheck knows, each with a pattern for its other names."""
PACK_SIZE = r"(block|pack|packing|packed|chunk|bin|row)_(size|len|length)|capacity|max_tokens"
"""More names of a packer's `max_length`. In a collator they may mean something else."""
PARAMETER = "_parameter"
"""The end of a setting that says which parameter has a known meaning: `max_length_parameter=n`."""
_SIDES = {"keep_start": "right", "keep_end": "left"}
DEFAULT_MAX_LENGTH = 64
"""A required `max_length` defaults to this, which truncates no ordinary generated row."""


class Parameters:
    """The named parameters of a callable, after its first `given` ones, which take the data."""

    def __init__(self, function: Callable[..., Any], given: int = 0) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        try:
            everything = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            everything = [Parameter("args", Parameter.VAR_POSITIONAL)]
        self.variadic = any(p.kind is p.VAR_POSITIONAL for p in everything)
        positional = [
            p for p in everything if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self.positional = [p.name for p in positional]
        named = [p for p in everything if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.named = {p.name: p for p in named if p not in positional[:given]}
        self._given: dict[tuple[str, str], Value] = {}
        """The real value to pass, by a parameter's name and the `repr` of its value in a case. A
        case holds an enum's value and not its member, whose class the controller may lack."""
        self._meanings: dict[str, str] = {}
        """seqcheck's name for each parameter that the user sets by its own name."""

    def recognising(self, spellings: Mapping[str, str], settings: Mapping[str, Any]) -> Self:
        """Rename the parameters that match the spellings to seqcheck's names, and return self.

        A parameter that the user sets keeps its name, and only its meaning is noted.
        """
        for ours, spelling in spellings.items():
            fitting = [name for name, p in self.named.items() if _is_called(p, spelling, ours)]
            theirs = settings.get(ours + PARAMETER)
            if theirs is not None and theirs not in self.named:
                raise unknown(f"parameter of {self.name}:", str(theirs), self.named)
            theirs = theirs or (ours if ours in self.named else next(iter(fitting), ours))
            if theirs != ours and theirs in settings:
                self._meanings[theirs] = ours
            elif theirs != ours:
                self.named = {ours if k == theirs else k: p for k, p in self.named.items()}
                self.positional = [ours if name == theirs else name for name in self.positional]
                if theirs == "truncation_side":
                    self._given |= {(ours, repr(mode)): side for mode, side in _SIDES.items()}
        return self

    def has_meaning(self, ours: str) -> bool:
        return ours in self.named or ours in self._meanings.values()

    def understood(self, values: Mapping[str, Value]) -> dict[str, Value]:
        """Return the values, with each that was set under another name also under seqcheck's."""
        modes: dict[Value, str] = {side: mode for mode, side in _SIDES.items()}
        found = dict(values)
        for theirs, value in arguments(values).items():
            if ours := self._meanings.get(theirs):
                found[ours] = modes.get(value, value) if ours == "truncation_mode" else value
        return found

    def described(self) -> list[str]:
        named = {p.name: name for name, p in self.named.items() if p.name != name} | self._meanings
        return [f"the parameter {theirs} as {ours}" for theirs, ours in named.items()]

    def call(self, arguments: Mapping[str, Any], *first: Any) -> str:
        """Return the call as Python source, for a message."""
        words = [f"{value!r:.300}" for value in first]
        words += [f"{name}={value!r:.80}" for name, value in arguments.items()]
        return f"{self.name}({', '.join(words)})"

    def __contains__(self, name: object) -> bool:
        return name in self.named

    def required(self) -> list[str]:
        return [name for name, p in self.named.items() if p.default is p.empty]

    def first_takes_rows(self, known: Collection[str]) -> bool:
        """Return whether the first parameter is required, and has none of the `known` names."""
        first = next(iter(self.positional), None)
        return first in self.required() and first not in known

    def require(self, fillable: Collection[str], advice: str = "") -> None:
        """Raise if the callable has a required parameter that is not among the `fillable`."""
        for name in self.required():
            if name not in fillable:
                theirs = self.named[name].name
                advice = advice or f"Give one with --set {theirs}=VALUE, or wrap it in a factory."
                if name in ("dataset", "ds", "rank", "world_size"):
                    advice += " For a packer or a loader, pass --kind packer or --kind loader."
                raise CannotCheck(
                    f"{self.name} needs a value for {theirs!r}, which seqcheck does not fill by "
                    f"name. {advice}"
                )

    def pick(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keyword arguments for those values that the callable has a parameter for."""
        picked = {}
        for name, value in values.items():
            if name in self.named:
                if self._given:
                    value = self._given.get((name, repr(value)), value)
                picked[self.named[name].name] = value
        return picked

    def known_options(self) -> list[Option]:
        """Return an option for each parameter of a known name. None is tried only where allowed."""
        found = []
        if "pad_token_id" in self or "tokenizer" in self:
            found.append(options.PAD_TOKEN_ID)
        if "eos_token_id" in self or "tokenizer" in self:
            found.append(Option("eos_token_id", (EOS, OTHER_EOS), size=True))
        if "max_length" in self:
            found.append(
                options.max_length(
                    self._default("max_length", DEFAULT_MAX_LENGTH),
                    optional=self._optional("max_length"),
                )
            )
        if "truncation_mode" in self:
            found.append(options.TRUNCATION_MODE)
        if "pad_to_multiple_of" in self:
            found.append(options.pad_to_multiple_of(self._default("pad_to_multiple_of", 1)))
        return found

    def _optional(self, name: str) -> bool:
        parameter = self.named[name]
        return parameter.default is None or any(
            w in str(parameter.annotation) for w in ("None", "Optional")
        )

    def _default(self, name: str, fallback: int) -> int | None:
        default = self.named[name].default
        if type(default) is int and default > 0:
            return default
        return None if self._optional(name) else fallback

    def options(
        self, target: Target, ours: Sequence[Option], filled: Collection[str] = ()
    ) -> tuple[Option, ...]:
        """Return `ours`, the `Target`'s options, and one for `--set` for each other parameter.

        A `Target` may give other values to an option of seqcheck's. The `filled` parameters get no
        option.
        """
        found = {option.name: option for option in ours}
        for name, values in target.options.items():
            if not values or (name not in self and name not in found):
                raise CannotCheck(
                    f"The option {name!r} needs values, and must be a parameter of {self.name} "
                    f"or one of {', '.join(found)}."
                )
            if name in self:
                plain = tuple(v.value if isinstance(v, Enum) else v for v in values)
                self._given |= {(name, repr(p)): v for p, v in zip(plain, values, strict=True)}
                found[name] = Option(name, plain, open=True)
            elif strange := [value for value in values if not found[name].accepts(value)]:
                raise CannotCheck(f"The option {name!r} cannot be {strange[0]!r}.")
            else:
                found[name] = replace(found[name], choices=tuple(values))
        others = [name for name in self.named if name not in {*found, *filled, "tokenizer"}]
        return (*found.values(), *(Option(name, (UNSET,), open=True) for name in others))


def _is_called(parameter: Parameter, spelling: str, ours: str) -> bool:
    """Return whether the parameter's name matches the spelling, and its type fits the meaning.

    A name such as `pad_token` or `eos` may be for a string or a flag, and not for an id.
    """
    is_number = ours.endswith(("_id", "_length"))
    other = isinstance(parameter.default, str | bool) or parameter.annotation in (str, bool)
    return bool(re.fullmatch(spelling, parameter.name)) and not (is_number and other)


def settable(names: Iterable[str]) -> list[Option]:
    """Return options of these names that the search leaves at None, and `--set` may change."""
    return [Option(name, (None,), open=True) for name in names]


def naming_options(settings: Mapping[str, Value], spellings: Collection[str]) -> list[Option]:
    """Return an option for each given setting that names a parameter, so the spec accepts it."""
    return settable(name + PARAMETER for name in spellings if name + PARAMETER in settings)


def is_wrong_call(crash: Crash) -> bool:
    """Return whether a crash on plain input suggests that the arguments had the wrong form."""
    is_tuple_wanted = crash.missing_key.isdigit() or "values to unpack" in crash.message
    return is_tuple_wanted or crash.error in ("TypeError", "AttributeError")


def wrong_call(call: str, crash: Crash, advice: str) -> CannotCheck:
    where = "".join(f"\n  {frame}" for frame in crash.frames)
    return CannotCheck(
        f"seqcheck found no way to call the target. {advice}\n"
        f"The call was: {call}\nIt raised {crash.message}{where}"
    )


def arguments(values: Mapping[str, Value]) -> dict[str, Any]:
    """Return the values to pass, leaving out those that stay at the callable's own default."""
    return {name: value for name, value in values.items() if value != UNSET}


def policy_of(target: Target, values: Mapping[str, Value], declared: Mapping[str, Value]) -> Policy:
    """Return the target's policy, changed by each valid value that is named as a policy is."""
    policy = target.policy
    for name, value in {**arguments(values), **declared}.items():
        if name in {field.name for field in fields(Policy)}:
            with suppress(ValueError):
                policy = policy.declaring({name: value})
    return policy
