"""The DeepSpeed config that a tiny model trains under: a user's own, or one that offloads."""

from collections.abc import Mapping
from typing import Any

from seqcheck.core import files
from seqcheck.core.case import Value

OFFLOADED = {
    "none": (),
    "optimizer": ("offload_optimizer",),
    "parameters": ("offload_param",),
    "both": ("offload_optimizer", "offload_param"),
}
_KEPT = (
    "zero_optimization", "data_types", "communication_data_type", "prescale_gradients",
    "gradient_predivide_factor", "sparse_gradients", "seq_parallel_communication_data_type",
)  # fmt: skip
"""The keys that say how gradients are sharded, summed and moved. The others are varied by the
search, would hide the gradient (the optimizer, clipping), or write to files and servers."""
_FOR_READING_THE_GRADIENT = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 0.0,
    "bf16": {"enabled": "auto"},
    "zero_force_ds_cpu_optimizer": False,  # Offloading would put Adam in the place of SGD.
}


def users_config(settings: Mapping[str, Value]) -> dict[str, Any] | None:
    """Read the file that the `deepspeed_config` setting names, if there is one."""
    path = settings.get("deepspeed_config")
    return None if path is None else files.read_json(str(path), "DeepSpeed config")


def stand_ins_for(given: dict[str, Any]) -> tuple[str, ...]:
    """Describe how the tiny model's config departs from a user's."""
    described: tuple[str, ...] = ()
    if left_out := [key for key, value in given.items() if key not in _KEPT and value != "auto"]:
        described += (f"of the DeepSpeed config, these keys are not used: {', '.join(left_out)}",)
    if "nvme" in _offload_devices(given.get("zero_optimization") or {}).values():
        described += ("what the DeepSpeed config offloads to NVMe goes to the CPU's memory",)
    return described


def for_tiny_model(given: dict[str, Any] | None, stage: int, offload: str) -> dict[str, Any]:
    """Return the config to train under: the kept keys of `given`, offloading only to the CPU."""
    kept = {key: value for key, value in (given or {}).items() if key in _KEPT}
    zero: dict[str, Any] = dict(kept.get("zero_optimization") or {}, stage=stage)
    for key in (*_offload_devices(zero), *OFFLOADED[offload]):
        zero[key] = {k: v for k, v in (zero.get(key) or {}).items() if k != "nvme_path"}
        zero[key]["device"] = "cpu"
    return kept | _FOR_READING_THE_GRADIENT | {"zero_optimization": zero}


def _offload_devices(zero: dict[str, Any]) -> dict[str, str]:
    sections = {key: zero[key] for key in OFFLOADED["both"] if isinstance(zero.get(key), dict)}
    devices = {key: section.get("device", "none") for key, section in sections.items()}
    return {key: device for key, device in devices.items() if device != "none"}
