"""Reads a callable's signature: which of its parameters seqcheck fills, and with what values."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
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
_PACK_SIZE = r"(block|pack|packing|packed|chunk|bin|row)_(size|len|length)|capacity|max_tokens"
"""More names of a packer's `max_length`. In a collator they may mean something else."""
_PARAMETER = "_parameter"
"""The end of a setting that says which parameter has a known meaning: `max_length_parameter=n`."""
COLUMN = "row."
"""The start of a setting that gives each row a key: `row.KEY=WHAT`."""
_MODES: dict[Value, str] = {"right": "keep_start", "left": "keep_end"}
"""The `truncation_mode` of each `truncation_side`."""
DEFAULT_MAX_LENGTH = 64
"""A required `max_length` defaults to this, which truncates no ordinary generated row."""
_REQUIRED_SIZES = {"max_length": DEFAULT_MAX_LENGTH, "pad_to_multiple_of": 1}


class Parameters:
    """The named parameters of a callable, after its first `given` ones, which take the data."""

    def __init__(self, function: Callable[..., Any], given: int = 0) -> None:
        self.name = getattr(function, "__name__", type(function).__name__)
        try:
            everything = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            everything = [Parameter("args", Parameter.VAR_POSITIONAL)]
        self.variadic = any(p.kind is p.VAR_POSITIONAL for p in everything)
        self.given = given
        self.positional = [p.name for p in everything if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.named = {
            p.name: p
            for p in everything
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
            and p.name not in self.positional[:given]
        }
        """Each parameter, by seqcheck's name for it, or else by its own."""
        self.meanings: dict[str, str] = {}
        """seqcheck's name for each parameter that the user sets by its own name."""
        self._real_values: dict[tuple[str, str], Value] = {}
        """The real value to pass, by a parameter's name and the `repr` of its value in a case. A
        case holds an enum's value and not its member, whose class the controller may lack."""

    def recognising(self, spellings: Mapping[str, str], settings: Mapping[str, Any]) -> Self:
        """Rename the parameters that match the spellings to seqcheck's names, and return self.

        A parameter that the user sets keeps its name, and only its meaning is noted.
        """
        for ours, spelling in spellings.items():
            theirs = settings.get(ours + _PARAMETER)
            if theirs is None:
                fitting = (name for name, p in self.named.items() if _is_called(p, spelling, ours))
                theirs = ours if ours in self else next(fitting, ours)
            elif theirs not in self:
                raise unknown(f"parameter of {self.name}:", str(theirs), self.named)
            if theirs == ours:
                continue
            if theirs in settings:
                self.meanings[theirs] = ours
                continue
            self.named = {ours if name == theirs else name: p for name, p in self.named.items()}
            self.positional = [ours if name == theirs else name for name in self.positional]
            if theirs == "truncation_side":
                self._real_values |= {(ours, repr(mode)): side for side, mode in _MODES.items()}
        return self

    def understood(self, values: Mapping[str, Value]) -> dict[str, Any]:
        """Return the values to pass, each also under seqcheck's name if it was set under another.

        The values that stay at the callable's own default are left out.
        """
        found = {name: value for name, value in values.items() if value != UNSET}
        for theirs, ours in self.meanings.items():
            if theirs in found:
                value = found[theirs]
                found[ours] = _MODES.get(value, value) if ours == "truncation_mode" else value
        return found

    def described(self) -> list[str]:
        """Return a phrase for each parameter that seqcheck knows by another name."""
        named = {p.name: name for name, p in self.named.items() if p.name != name} | self.meanings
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
                if self._real_values:
                    value = self._real_values.get((name, repr(value)), value)
                picked[self.named[name].name] = value
        return picked

    def options(
        self,
        target: Target,
        settings: Mapping[str, Value],
        ours: Iterable[Option],
        filled: Collection[str] = (),
    ) -> tuple[Option, ...]:
        """Return `ours`, the `Target`'s options, and one for `--set` for each other parameter.

        A `Target` may give other values to an option of seqcheck's. The driver passes the `filled`
        parameters itself, so they get no option. Raise if a required parameter would get no value.
        """
        found = {option.name: option for option in ours}
        self.require({*found, *filled, *target.options, *settings})
        for name, values in target.options.items():
            if not values or (name not in self and name not in found):
                raise CannotCheck(
                    f"The option {name!r} needs values, and must be a parameter of {self.name} "
                    f"or one of {', '.join(found)}."
                )
            if name in self:
                plain = tuple(v.value if isinstance(v, Enum) else v for v in values)
                self._real_values |= {
                    (name, repr(p)): v for p, v in zip(plain, values, strict=True)
                }
                found[name] = Option(name, plain, open=True)
            elif strange := [value for value in values if not found[name].accepts(value)]:
                raise CannotCheck(f"The option {name!r} cannot be {strange[0]!r}.")
            else:
                found[name] = replace(found[name], choices=tuple(values))
        others = [name for name in self.named if name not in {*found, *filled, "tokenizer"}]
        return (*found.values(), *(Option(name, (UNSET,), open=True) for name in others))

    def size_option(self, name: str) -> Option:
        """Return the option for `max_length` or `pad_to_multiple_of`, from the parameter's default.

        None is tried only if the default or the annotation allows it.
        """
        parameter = self.named[name]
        default = parameter.default
        optional = default is None or bool(re.search("None|Optional", str(parameter.annotation)))
        if type(default) is not int or default < 1:
            default = None if optional else _REQUIRED_SIZES[name]
        if name == "max_length":
            return options.max_length(default, optional=optional)
        return options.pad_to_multiple_of(default)


def collator_parameters(target: Target, job_settings: Mapping[str, Value]) -> Parameters:
    """Return the parameters of a collator or a packer. A factory's have `given` equal to 0.

    A collate function's first parameter takes the rows, so it is required and has no known name. A
    packer's class may take the rows in the same way. Any other callable is a factory.
    """
    settings = {**target.options, **job_settings}
    packs = target.kind == "packer"

    def after(given: int) -> Parameters:
        found = Parameters(target.function, given).recognising(OF_COLLATORS, settings)
        if packs and "max_length" not in (*found.named, *found.meanings.values()):
            # The second parameter of `fn(rows, n)` can only be the limit.
            second = {*found.positional[1:2]} & ({*found.required()} - OF_COLLATORS.keys())
            spellings = [_PACK_SIZE, *second] if given else [_PACK_SIZE]
            found.recognising({"max_length": "|".join(spellings)}, settings)
        return found

    whole = after(0)
    is_class = inspect.isclass(target.function)
    if whole.positional:
        unfilled = {*whole.required()} - {*OF_COLLATORS, *settings}
        takes_rows = whole.positional[0] in unfilled and (packs or not is_class)
    else:
        takes_rows = whole.variadic and not is_class
    return after(1) if takes_rows else whole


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


def describing_options(settings: Iterable[str], spellings: Collection[str]) -> list[Option]:
    """Return an option for each setting that names a parameter or a row's key.

    Such settings have names of the user's choice, so a spec accepts only those that were given.
    """
    naming = [name + _PARAMETER for name in spellings]
    return settable(name for name in settings if name in naming or name.startswith(COLUMN))


def is_wrong_call(crash: Crash) -> bool:
    """Return whether a crash on plain input suggests that the arguments had the wrong form."""
    is_tuple_wanted = crash.missing_key.isdigit() or "values to unpack" in crash.message
    return is_tuple_wanted or crash.error in ("TypeError", "AttributeError")


def wrong_call(call: str, crash: Crash, advice: str) -> CannotCheck:
    """Return the error for a target that took none of the calls that seqcheck tried."""
    where = "".join(f"\n  {frame}" for frame in crash.frames)
    return CannotCheck(
        f"seqcheck found no way to call the target. {advice}\n"
        f"The call was: {call}\nIt raised {crash.message}{where}"
    )


def policy_of(target: Target, values: Mapping[str, Value], declared: Mapping[str, Value]) -> Policy:
    """Return the target's policy, changed by each valid value that is named as a policy is."""
    policy = target.policy
    for name, value in {**values, **declared}.items():
        if name in vars(policy):
            with suppress(ValueError):
                policy = policy.declaring({name: value})
    return policy
