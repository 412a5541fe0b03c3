"""Reads the YAML file that `trl sft` and TRL's other commands take as `--config`."""

import os
from argparse import ArgumentParser
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from enum import EnumType
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.preflighting.config import removed_keys
from seqcheck.preflighting.config.job_kinds import NAMES, hints_of, kinds_of
from seqcheck.preflighting.diagnosis import of_error
from seqcheck.preflighting.inspection import Inspection, WouldStop
from seqcheck.targets.driver import versions

_OF_LAUNCHERS = {"num_processes": int, "use_deepspeed": bool, "use_fsdp": bool, "zero_stage": int}
_POSITIVE = (
    "max_length",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "pad_to_multiple_of",
    "num_processes",
)
_CHOICES = {
    "truncation_mode": ("keep_start", "keep_end"),
    "packing_strategy": ("bfd", "bfd_split", "bfd-requeue", "wrapped"),
}


@dataclass(eq=False)
class TrlConfig(dict[str, Any]):
    """The keys that TRL or its launcher takes, each with a value of its field's type."""

    path: Path
    kinds: tuple[str, ...]
    """The trainers that its keys fit."""
    foreign: dict[str, Any]
    """The keys that are neither TRL's nor its launchers', and so are for the user's own script."""
    inspection: Inspection
    """Collects the faults of this file, and of the files that it names."""

    def names(self, key: str) -> list[str]:
        """Return the value of a key that takes either one name or a list of names."""
        given = self.get(key) or []
        return [str(name) for name in (given if isinstance(given, list) else [given])]

    def find(self, name: Any) -> Path:
        """Return a file's path: in the working folder, as in TRL, or else beside the config."""
        places = (Path(str(name)).expanduser(), self.path.parent / str(name))
        return next(filter(os.path.exists, places), places[0])


def read(path: files.PathLike, inspection: Inspection, trainer: str | None = None) -> TrlConfig:
    """Read and type a config's keys. `trainer` is the kind of job, if the user has named it."""
    path = Path(path)
    require_utf_8(path, "TRL")
    given = {str(key): value for key, value in files.read_yaml(path, "TRL config").items()}
    if "distributed_type" in given:
        raise CannotCheck(f"{path} is an Accelerate config. Give it as --accelerate.")
    kinds = kinds_of(path, given, trainer)
    hints: dict[str, Any] = {"env": Any}
    for kind in kinds:  # A key may have another type in each, as `loss_type` has.
        hints |= {k: v if hints.get(k, v) == v else hints[k] | v for k, v in hints_of(kind).items()}
    gone = set().union(*removed_keys.BY_KIND.values()) - hints.keys()
    if removed := [key for key in given if key in gone]:
        releases = " and ".join(f"{n} {v}" for n, v in versions("trl", "transformers").items())
        heading = f"TRL stops on keys that {releases} no longer have: {', '.join(removed)}."
        older = "If the job will run on older releases, name them: --with trl==VERSION."
        remedies = map(removed_keys.remedy, removed)
        inspection.stop("removed keys", "\n".join([heading, *remedies, older]))
    # Check the rest of the config as it will be once the removed keys are renamed.
    for key in removed:
        value = given.pop(key)
        if (renamed := removed_keys.RENAMED.get(key)) in hints:
            given.setdefault(renamed, value)
    others = {key: value for key, value in given.items() if key not in hints}
    # The launchers are imported only if some key may be theirs.
    foreign = {
        key: value
        for key, value in others.items()
        if not any(key in options for options in _launcher_options())
    }
    config = TrlConfig(path, kinds, foreign, inspection)
    if foreign:
        _check_foreign(config, {*hints, "accelerate_config", "num_processes"})
    elif others:
        _check_launcher_keys(others, inspection)
    for key, value in given.items():
        try:
            if key not in foreign:
                config[key] = _typed(key, value, (_OF_LAUNCHERS | hints).get(key))
        except CannotCheck as error:
            inspection.bad_input.append(f"In the TRL config {path}: {error}")
    return config


def require_utf_8(path: Path, reader: str, *, is_json: bool = False) -> None:
    """Raise `WouldStop` if a config is not UTF-8, such as the UTF-16 that PowerShell writes.

    `reader` names the library that would stop on it.
    """
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return  # A pipe can be read only once, and the config's own reader names other errors.
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(files.MOST_BYTES["YAML"])
    except UnicodeDecodeError as error:
        message = f"{reader} would stop on {path}. {of_error(error)}"
        raise WouldStop("config not loaded", message) from None
    if is_json and text.startswith("\ufeff"):
        message = f"{reader} would stop on the byte-order mark of {path}. Save it without one."
        raise WouldStop("config not loaded", message)


def _check_foreign(config: TrlConfig, known: Collection[str]) -> None:
    """Report the keys that look misspelt, or that belong to another trainer.

    They are errors, unless other keys show that a script of the user's own reads the config.
    """
    near = {}
    for key in config.foreign:
        takers = [name for kind, name in NAMES.items() if key in hints_of(kind)]
        alike = get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0.85)
        if takers:
            near[key] = f"It is a key of {' and '.join(takers)} jobs."
        elif alike and abs(len(alike[0]) - len(key)) <= 2:
            near[key] = f"Did you mean {alike[0]!r}?"
    for key, guess in near.items():
        message = (
            f"The TRL config {config.path} has the key {key!r}, which {NAMES[config.kinds[0]]} "
            "does not take."
        )
        if len(near) == len(config.foreign):
            config.inspection.bad_input.append(f"{message} {guess}")
        elif key != "dataset_configs":  # alignment-handbook has it beside dataset_mixer.
            config.inspection.warn(
                f"unknown key {key}", f"{message} Unless your script reads it: {guess}"
            )


def _typed(key: str, value: Any, hint: Any) -> Any:
    """Convert a value to its field's type, or raise `CannotCheck`.

    YAML reads `2e-5` and a quoted `'no'` as strings, and a bare `no` as false.
    """
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else [hint]
    # Every field that takes an enum also takes its value as a str.
    kinds = {kind for kind in members if not isinstance(kind, EnumType)}
    if isinstance(value, str) and value.lower() in ("none", "null") and NoneType in kinds:
        value = value if str in kinds and int not in kinds else None
    if value is False and str in kinds and bool not in kinds:
        value = "no"
    scalars: list[type] = [kind for kind in (bool, int, float, str) if kind in kinds]
    # A flag or a name may be left empty. A number may only if its field is optional.
    empty = value is None and kinds & {NoneType, bool, str}
    if scalars and kinds <= {*scalars, NoneType} and not empty:
        value = _first_that_fits(key, value, scalars)
    if key in _POSITIVE and value not in (None, "auto"):
        if type(value) is not int or value < 1:
            raise CannotCheck(f"{key} must be a whole number from 1 up, not {value!r:.40}.")
    elif key in _CHOICES and value not in _CHOICES[key]:
        raise unknown(key, str(value), _CHOICES[key])
    return value


def _first_that_fits(key: str, value: Any, kinds: list[type]) -> Any:
    for kind in kinds:
        if kind is str and not isinstance(value, dict | list):
            return str(value)
        if isinstance(value, bool) and kind is not bool:
            continue
        with suppress(ValidationError):
            return TypeAdapter(kind).validate_python(value)
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    raise CannotCheck(f"{key} must be {' or '.join(names[k] for k in kinds)}, not {value!r:.40}.")


@cache
def _launcher_options() -> tuple[dict[str, bool], dict[str, bool]]:
    """Return the options of torchrun and of Accelerate, each with whether it takes a value."""
    from accelerate.commands.launch import launch_command_parser
    from torch.distributed.run import get_args_parser

    def of(parser: ArgumentParser) -> dict[str, bool]:
        actions = parser._option_string_actions.items()
        return {name[2:]: action.nargs != 0 for name, action in actions if name[1] == "-"}

    return of(get_args_parser()), of(launch_command_parser()) | {"accelerate_config": True}


def _check_launcher_keys(given: Mapping[str, Any], inspection: Inspection) -> None:
    """Check the keys that TRL does not know, and so passes to its launcher as `--KEY VALUE`.

    The launcher is torchrun if torchrun knows them all, and otherwise Accelerate.
    """
    torchrun, accelerate = _launcher_options()
    options = torchrun if given.keys() <= torchrun.keys() else accelerate
    if lacking := sorted(given.keys() - options.keys()):
        inspection.stop(
            "two launchers",
            f"{', '.join(lacking)} is torchrun's, and {min(given.keys() - torchrun.keys())} is "
            "Accelerate's. TRL hands them all to one launcher, which stops on the other's.",
        )
    for key in given:
        if options.get(key) is False:
            inspection.stop(
                "launcher flag",
                f"TRL hands `--{key} {given[key]}` to its launcher. That flag takes no value, so "
                f"the launcher looks for a script named {given[key]}. Give --{key} on the command "
                "line.",
            )
