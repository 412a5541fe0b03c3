"""Reads the YAML file that `trl sft --config` and `trl dpo --config` take."""

import dataclasses
import types
import typing
from dataclasses import dataclass
from difflib import get_close_matches
from enum import Enum
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck, unknown

# TRL's command hands the keys that it does not know to its launcher.
_LAUNCHER_KEYS = ("env", "accelerate_config")
_PROCESS_COUNTS = ("num_processes", "nproc_per_node", "nnodes")
_POSITIVE = (
    "max_length",
    "per_device_train_batch_size",
    "gradient_accumulation_steps",
    "pad_to_multiple_of",
    *_PROCESS_COUNTS,
)
_CHOICES = {
    "truncation_mode": ("keep_start", "keep_end"),
    "packing_strategy": ("bfd", "bfd_split", "bfd-requeue", "wrapped"),
}


@dataclass(frozen=True, kw_only=True)
class TrlConfig:
    path: Path
    entries: dict[str, Any]
    kind: str | None
    """`sft` or `dpo`, if some key belongs to only one of them."""
    foreign: tuple[str, ...]
    """Keys that are neither TRL's nor near misses of them. They may be for a custom script."""

    def find(self, name: str) -> Path:
        """TRL looks in the working folder. The config's own folder is tried after that."""
        places = (Path(name).expanduser(), self.path.parent / name)
        return next((place for place in places if place.exists()), places[0])


def read(path: files.PathLike) -> TrlConfig:
    import trl

    path = Path(path)
    given = {str(key): value for key, value in files.read_yaml(path, "TRL config").items()}
    if "distributed_type" in given:
        raise CannotCheck(f"{path} is an Accelerate config. Give it as --accelerate.")
    sft, dpo = _hints(trl.SFTConfig), _hints(trl.DPOConfig)
    sft_only, dpo_only = (given.keys() & a.keys() - b.keys() for a, b in ((sft, dpo), (dpo, sft)))
    if sft_only and dpo_only:
        raise CannotCheck(
            f"The TRL config {path} has {min(sft_only)}, which only SFT takes, and "
            f"{min(dpo_only)}, which only DPO takes."
        )
    hints = _hints(trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig) | sft | dpo
    hints |= dict.fromkeys(_LAUNCHER_KEYS, Any) | dict.fromkeys(_PROCESS_COUNTS, int)
    entries, foreign = {}, []
    for key, value in given.items():
        if key in hints:
            try:
                entries[key] = _typed(key, value, hints[key])
            except CannotCheck as error:
                raise CannotCheck(f"In the TRL config {path}: {error}") from None
        elif near := get_close_matches(key.lower(), hints, n=1, cutoff=0.8):
            raise CannotCheck(
                f"The TRL config {path} has the key {key!r}, which trl {trl.__version__} does not "
                f"know. Did you mean {near[0]!r}?"
            )
        else:
            foreign.append(key)
    kind = "sft" if sft_only else "dpo" if dpo_only else None
    return TrlConfig(path=path, entries=entries, kind=kind, foreign=tuple(foreign))


def _hints(*configs: Any) -> dict[str, Any]:
    return {field.name: field.type for config in configs for field in dataclasses.fields(config)}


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
