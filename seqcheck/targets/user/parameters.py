"""Reads a callable's signature: which of its parameters seqcheck fills, and with what values."""

import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import fields, replace
from enum import Enum
from inspect import Parameter
from pathlib import Path
from typing import Any

from seqcheck.core import options
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.options import Option
from seqcheck.core.policy import Policy
from seqcheck.targets.target import Target
from seqcheck.trace.vocabulary import EOS, OTHER_EOS

FILLED = (
    "pad_token_id",
    "eos_token_id",
    "tokenizer",
    "max_length",
    "truncation_mode",
    "pad_to_multiple_of",
)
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
        """A case holds an enum's value and not its member, whose class the controller may lack."""

    def __contains__(self, name: object) -> bool:
        return name in self.named

    def required(self) -> list[str]:
        return [name for name, p in self.named.items() if p.default is p.empty]

    def require(self, fillable: Collection[str]) -> None:
        for name in self.required():
            if name not in fillable:
                raise CannotCheck(
                    f"{self.name} needs a value for {name!r}, which seqcheck does not fill "
                    "by name. "
                    f"Give one with --set {name}=VALUE, or wrap it in a factory."
                )

    def pick(self, values: Mapping[str, Any]) -> dict[str, Any]:
        named = ((name, value) for name, value in values.items() if name in self.named)
        return {name: self._given.get((name, repr(value)), value) for name, value in named}

    def known_options(self) -> list[Option]:
        """The options that parameters of these names ask for. None is passed only where allowed."""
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
        """seqcheck's options, those of a `Target`, and every other parameter, for `--set` to fix.

        A `Target` may give other values to an option of seqcheck's.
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


def definition_of(function: Callable[..., Any]) -> str:
    """`file.py:name` of a top-level function or class. One that is made by a call has none."""
    name = getattr(function, "__qualname__", "<an instance or a partial>")
    file = getattr(sys.modules.get(getattr(function, "__module__", "")), "__file__", None)
    return f"{Path(os.path.relpath(file)).as_posix()}:{name}" if file and "<" not in name else ""


UNSET = "<unset>"
"""Stands for a parameter's own default, which need not be plain data."""


def arguments(values: Mapping[str, Value]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value != UNSET}


def policy_of(target: Target, values: Mapping[str, Value], declared: Mapping[str, Value]) -> Policy:
    """A parameter named as a policy declares that policy, if it has a value that one can have."""
    policy = target.policy
    for name, value in {**arguments(values), **declared}.items():
        if name in {field.name for field in fields(Policy)}:
            try:
                policy = policy.declaring({name: value})
            except ValueError:
                continue
    return policy
