"""Reads the layout and the engine out of a file for `accelerate launch --config_file`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from seqcheck.core import files
from seqcheck.core.case import Values
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout

_DDP_TYPES = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU", "MULTI_NPU", "MULTI_HPU", "MULTI_MLU")
_AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
_KEYS = (
    "distributed_type", "num_processes", "parallelism_config", "deepspeed_config", "fsdp_config",
)  # fmt: skip
_KEYS_IN = {
    "deepspeed_config": ("zero_stage", "deepspeed_config_file"),
    "fsdp_config": ("fsdp_version",),
    "zero_optimization": ("stage",),
}


@dataclass(frozen=True)
class AccelerateConfig:
    path: Path
    layout: Layout
    engine: str
    """`ddp`, `fsdp1`, `fsdp2`, or `zero0` to `zero3`."""
    entries: dict[str, Any]
    deepspeed_file: Path | None
    deepspeed: dict[str, Any] | None
    """The DeepSpeed config that this config names, if any."""

    @property
    def settings(self) -> Values:
        """The trainer options that this config fixes."""
        if not self.engine.startswith("zero"):
            return {} if self.engine == "ddp" else {"engine": self.engine}
        settings: Values = {"engine": self.engine}
        if self.deepspeed_file:
            return settings | {"deepspeed_config": os.path.relpath(self.deepspeed_file)}
        section = _section(self.entries, "deepspeed_config")
        optimizer, parameters = (
            str(section.get(f"offload_{what}_device")).lower() != "none"
            for what in ("optimizer", "param")
        )
        # Only ZeRO-3 reads offload_param_device.
        if parameters and self.engine == "zero3":
            settings["offload"] = "both" if optimizer else "parameters"
        elif optimizer:
            settings["offload"] = "optimizer"
        return settings


def read(path: files.PathLike, overrides: dict[str, Any] | None = None) -> AccelerateConfig:
    """Read the file. `overrides` are options of Accelerate's command line, which win over it."""
    path = Path(path)
    entries = files.read_yaml(path, "Accelerate config") | (overrides or {})
    try:
        _refuse_misspelt(entries, _KEYS)
        file = _deepspeed_file(entries, path)
        deepspeed = files.read_json(file, "DeepSpeed config") if file else None
        if entries.get("distributed_type") is None:
            raise CannotCheck(
                "There is no distributed_type. `accelerate config` writes such a file."
            )
        kind = str(entries["distributed_type"] or "NO").upper()  # YAML reads a bare NO as false.
        engine = _engine(kind, entries, deepspeed)
        layout = _layout(entries)
        if kind == "NO" and layout.world_size > 1:
            raise CannotCheck(
                f"distributed_type NO starts one process, and num_processes is {layout.world_size}."
            )
        return AccelerateConfig(path, layout, engine, entries, file, deepspeed)
    except CannotCheck as error:
        raise CannotCheck(f"In the Accelerate config {path}: {error}") from None


def _section(entries: dict[str, Any], name: str) -> dict[str, Any]:
    section = entries.get(name) or {}
    if not isinstance(section, dict):
        raise CannotCheck(f"{name} must be a mapping, not {section!r:.40}.")
    _refuse_misspelt(section, _KEYS_IN.get(name, ()))
    return section


def _refuse_misspelt(entries: dict[str, Any], keys: Sequence[str]) -> None:
    """Raise if a key is nearly one of `keys`. Ignoring it would check the wrong layout."""
    for key in entries.keys() - keys:
        near = get_close_matches(str(key).lower(), keys, n=1, cutoff=0.88)
        if near and near[0] not in entries:
            raise CannotCheck(f"Unknown key {key!r}. Did you mean {near[0]!r}?")


def _number(entries: dict[str, Any], name: str, default: int, least: int = 1) -> int:
    value = entries.get(name)
    return default if value is None else whole_number(name, value, least)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """Return the value of the key `name` as an int, or raise `CannotCheck`."""
    if not str(value).isdecimal() or int(value) < least:
        raise CannotCheck(f"{name} must be a whole number from {least} up, not {value!r:.40}.")
    return int(value)


def _layout(entries: dict[str, Any]) -> Layout:
    given = _section(entries, "parallelism_config")
    names = [f"parallelism_config_{axis}_size" for axis in _AXES]
    for key in given:
        if key not in names and str(key).endswith("_size"):
            raise unknown("key", key, names)
    _refuse_misspelt(given, names)
    replicate, shard, tp, cp, sp = (_number(given, name, 1) for name in names)
    if entries.get("num_processes") == -1:  # left for the command line to give
        entries = {}
    product = replicate * shard * tp * cp * sp
    ranks = _number(entries, "num_processes", product)
    dp, left_over = divmod(ranks, tp * cp * sp)
    # Accelerate works the DP size out by itself only under Ulysses, or with no other axis.
    implied = replicate * shard == 1 and (sp > 1 or tp * cp == 1)
    if left_over or not (implied or product == ranks):
        raise CannotCheck(
            f"num_processes is {ranks}, and the sizes of parallelism_config multiply to {product}."
        )
    return Layout(dp=dp, tp=tp, cp=cp, sp=sp)


def _engine(kind: str, entries: dict[str, Any], deepspeed: dict[str, Any] | None) -> str:
    if kind == "FSDP":
        return f"fsdp{_number(_section(entries, 'fsdp_config'), 'fsdp_version', 1)}"
    if kind == "DEEPSPEED":
        stage = _number(_section(entries, "deepspeed_config"), "zero_stage", 2, least=0)
        return f"zero{stage if deepspeed is None else zero_stage(deepspeed, stage)}"
    if kind not in _DDP_TYPES:
        raise unknown("distributed_type", kind, (*_DDP_TYPES, "DEEPSPEED", "FSDP"))
    return "ddp"


def _deepspeed_file(entries: dict[str, Any], path: Path) -> Path | None:
    """Return the path of the DeepSpeed config that these entries name, if any.

    Accelerate looks in the working folder. The config's own folder is tried after that.
    """
    name = _section(entries, "deepspeed_config").get("deepspeed_config_file")
    if name in (None, "none"):
        return None
    named = Path(str(name))
    return next(filter(Path.is_file, (named, path.parent / named, path.parent / named.name)), named)


def zero_stage(deepspeed: dict[str, Any], auto: int) -> int:
    """Return the stage that a DeepSpeed config sets, or `auto` if it leaves that open."""
    _refuse_misspelt(deepspeed, ("zero_optimization",))
    zero = _section(deepspeed, "zero_optimization")
    return auto if zero.get("stage") == "auto" else _number(zero, "stage", 0, least=0)
