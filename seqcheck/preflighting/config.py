"""Reads the YAML file that `trl sft` and TRL's other commands take as `--config`."""

import os
import types
import typing
from collections.abc import Collection
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.preflighting import diagnosis, job_kinds, launcher_keys, removed_keys
from seqcheck.preflighting.problems import Problems, WouldStop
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


@dataclass(frozen=True, kw_only=True)
class TrlConfig:
    path: Path
    entries: dict[str, Any]
    kinds: tuple[str, ...]
    """The trainers that its keys fit."""
    foreign: dict[str, Any]
    """The keys that are neither TRL's nor its launchers', and so are for the user's own script."""

    def find(self, name: str) -> Path:
        """TRL looks in the working folder. The config's own folder is tried after that."""
        places = (Path(name).expanduser(), self.path.parent / name)
        return next((place for place in places if os.path.exists(place)), places[0])


def read(path: files.PathLike, problems: Problems, trainer: str | None = None) -> TrlConfig:
    path = Path(path)
    require_utf_8(path, "TRL")
    given = {str(key): value for key, value in files.read_yaml(path, "TRL config").items()}
    if "distributed_type" in given:
        raise CannotCheck(f"{path} is an Accelerate config. Give it as --accelerate.")
    kinds = job_kinds.kinds_of(path, given, trainer)
    hints: dict[str, Any] = {"env": Any}
    for kind in kinds:  # A key may have another type in each, as `loss_type` has.
        hints |= {
            k: v if hints.get(k, v) == v else hints[k] | v
            for k, v in job_kinds.hints_of(kind).items()
        }
    gone = set().union(*removed_keys.BY_KIND.values()) - hints.keys()
    if removed := [key for key in given if key in gone]:
        releases = " and ".join(f"{n} {v}" for n, v in versions("trl", "transformers").items())
        heading = f"TRL stops on keys that {releases} no longer have: {', '.join(removed)}."
        problems.stop("removed keys", "\n".join([heading, *map(removed_keys.remedy, removed)]))
    # The rest is checked as it will be once those are renamed.
    for key in removed:
        value = given.pop(key)
        if (renamed := removed_keys.RENAMED.get(key)) in hints:
            given.setdefault(renamed, value)
    others = {key: value for key, value in given.items() if key not in hints}
    launching = {key: value for key, value in others.items() if launcher_keys.is_one(key)}
    foreign = {key: value for key, value in others.items() if key not in launching}
    _check_foreign(
        path,
        job_kinds.NAMES[kinds[0]],
        foreign,
        {*hints, "accelerate_config", "num_processes"},
        problems,
    )
    if not foreign:
        launcher_keys.check(launching, problems)
    entries = {}
    for key in [key for key in given if key not in foreign]:
        try:
            entries[key] = _typed(key, given[key], hints.get(key) or _OF_LAUNCHERS.get(key, Any))
        except CannotCheck as error:
            problems.bad_input.append(f"In the TRL config {path}: {error}")
    return TrlConfig(path=path, entries=entries, kinds=kinds, foreign=foreign)


def require_utf_8(path: Path, reader: str, *, is_json: bool = False) -> None:
    """TRL and its launchers open their configs as UTF-8, so PowerShell's UTF-16 stops them."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return  # A pipe can be read only once, and the config's own reader names other errors.
    try:
        with path.open(encoding="utf-8") as file:
            text = file.read(files.MOST_BYTES["YAML"])
    except UnicodeDecodeError as error:
        message = f"{reader} would stop on {path}. {diagnosis.of_error(error)}"
        raise WouldStop("config not loaded", message) from None
    if is_json and text.startswith("\ufeff"):
        message = f"{reader} would stop on the byte-order mark of {path}. Save it without one."
        raise WouldStop("config not loaded", message)


def _check_foreign(
    path: Path, trainer: str, foreign: Collection[str], known: Collection[str], problems: Problems
) -> None:
    """Beside keys that are plainly a script's own, one that looks misspelt may be its own too."""
    near = {}
    for key in foreign:
        takers = [name for kind, name in job_kinds.NAMES.items() if key in job_kinds.hints_of(kind)]
        alike = get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=0.85)
        if takers:
            near[key] = f"It is a key of {' and '.join(takers)} jobs."
        elif alike and abs(len(alike[0]) - len(key)) <= 2:
            near[key] = f"Did you mean {alike[0]!r}?"
    for key, guess in near.items():
        message = f"The TRL config {path} has the key {key!r}, which {trainer} does not take."
        if len(near) == len(foreign):
            problems.bad_input.append(f"{message} {guess}")
        elif key != "dataset_configs":  # alignment-handbook's, beside dataset_mixer
            problems.warn(f"unknown key {key}", f"{message} Unless your script reads it: {guess}")


def _typed(key: str, value: Any, hint: Any) -> Any:
    """YAML reads `2e-5` and a quoted `'no'` as strings, and a bare `no` as false."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = set(typing.get_args(hint) if union else (hint,))
    # Every field that takes an enum also takes its value as a str.
    kinds = {kind for kind in kinds if not (isinstance(kind, type) and issubclass(kind, Enum))}
    if isinstance(value, str) and value.lower() in ("none", "null") and type(None) in kinds:
        value = value if str in kinds and int not in kinds else None
    if value is False and str in kinds and bool not in kinds:
        value = "no"
    scalars: list[type] = [kind for kind in (bool, int, float, str) if kind in kinds]
    # A flag or a name may be left empty. A number may only if its field is optional.
    empty = value is None and bool(kinds & {type(None), bool, str})
    if scalars and kinds <= {*scalars, type(None)} and not empty:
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
        try:
            return TypeAdapter(kind).validate_python(value)
        except ValidationError:
            continue
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    raise CannotCheck(f"{key} must be {' or '.join(names[k] for k in kinds)}, not {value!r:.40}.")
