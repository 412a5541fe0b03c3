"""Reads the layout and the engine out of a file for `accelerate launch --config_file`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqcheck import storage
from seqcheck.case import Layout
from seqcheck.errors import CannotCheck, unknown

_PLAIN = ("NO", "MULTI_CPU", "MULTI_GPU", "MULTI_XPU", "MULTI_NPU", "MULTI_HPU", "MULTI_MLU")
_AXES = ("dp_replicate", "dp_shard", "tp", "cp", "sp")


@dataclass(frozen=True, kw_only=True)
class AccelerateConfig:
    path: Path
    layout: Layout
    engine: str
    """`ddp`, `fsdp1`, `fsdp2`, or `zero0` to `zero3`."""
    entries: dict[str, Any]


def read(path: storage.PathLike) -> AccelerateConfig:
    path = Path(path)
    entries = storage.read_yaml(path, "Accelerate config")
    try:
        return AccelerateConfig(
            path=path, layout=_layout(entries), engine=_engine(entries, path), entries=entries
        )
    except CannotCheck as error:
        raise CannotCheck(f"In the Accelerate config {path}: {error}") from None


def _section(entries: dict[str, Any], name: str) -> dict[str, Any]:
    section = entries.get(name) or {}
    if not isinstance(section, dict):
        raise CannotCheck(f"{name} must be a mapping, not {section!r:.40}.")
    return section


def _number(entries: dict[str, Any], name: str, default: int, least: int = 1) -> int:
    value = entries.get(name)
    if value is None:
        return default
    if not str(value).isdecimal() or int(value) < least:
        raise CannotCheck(f"{name} must be a whole number from {least} up, not {value!r:.40}.")
    return int(value)


def _layout(entries: dict[str, Any]) -> Layout:
    given = _section(entries, "parallelism_config")
    names = [f"parallelism_config_{axis}_size" for axis in _AXES]
    for key in given:
        if str(key).endswith("_size") and key not in names:
            raise unknown("key", key, names)
    replicate, shard, tp, cp, sp = (_number(given, name, 1) for name in names)
    ranks = _number(entries, "num_processes", replicate * shard * tp * cp * sp)
    if ranks % (tp * cp * sp) or replicate * shard not in (1, ranks // (tp * cp * sp)):
        raise CannotCheck(
            f"num_processes is {ranks}, and the sizes of parallelism_config multiply to "
            f"{replicate * shard * tp * cp * sp}."
        )
    return Layout(dp=ranks // (tp * cp * sp), tp=tp, cp=cp, sp=sp)


def _engine(entries: dict[str, Any], path: Path) -> str:
    if "distributed_type" not in entries:
        raise CannotCheck("There is no distributed_type. `accelerate config` writes such a file.")
    # YAML reads a bare NO as false.
    kind = str(entries["distributed_type"] or "NO").upper()
    if kind == "FSDP":
        return f"fsdp{_number(_section(entries, 'fsdp_config'), 'fsdp_version', 1)}"
    if kind == "DEEPSPEED":
        return f"zero{_zero_stage(_section(entries, 'deepspeed_config'), path)}"
    if kind not in _PLAIN:
        raise unknown("distributed_type", kind, (*_PLAIN, "DEEPSPEED", "FSDP"))
    return "ddp"


def deepspeed_file(section: dict[str, Any], path: Path) -> Path | None:
    """Accelerate looks in the working folder. The config's own folder is tried after that."""
    name = section.get("deepspeed_config_file")
    if name in (None, "none"):
        return None
    places = (Path(str(name)), path.parent / str(name), path.parent / Path(str(name)).name)
    return next((place for place in places if place.is_file()), places[0])


def _zero_stage(section: dict[str, Any], path: Path) -> int:
    stage = _number(section, "zero_stage", 2, least=0)
    if file := deepspeed_file(section, path):
        zero = _section(storage.read_json(file, "DeepSpeed config"), "zero_optimization")
        return stage if zero.get("stage") == "auto" else _number(zero, "stage", 0, least=0)
    return stage
