"""Imports Megatron on a CPU, from a wheel or from a checkout."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.observation import Recipe
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.targets.driver import Job, versions

_KERNELS = {
    cpu_patches.PLAIN_MAMBA: Recipe(
        "seqcheck.stand_ins.megatron_kernels", "use_plain_mamba_kernels", {}
    ),
    cpu_patches.PLAIN_NORM: Recipe(
        "seqcheck.stand_ins.megatron_kernels", "mark_norms_for_sequence_parallel", {}
    ),
}
"""By name, since their module imports torch."""


def checkout_of(job: Job) -> Path | None:
    if "checkout" not in job.settings:
        return None
    folder = Path(str(job.settings["checkout"])).expanduser().resolve()
    if not (folder / "megatron" / "core").is_dir():
        raise CannotCheck(f"{folder} is no Megatron-LM checkout: it has no megatron/core.")
    return folder


def import_megatron(
    job: Job, oldest: str, *, for_models: bool = False
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the versions, and the stand-ins that are now in force."""
    checkout = checkout_of(job)
    if checkout and str(checkout) not in sys.path:
        sys.path.insert(0, str(checkout))
    described = cpu_patches.for_megatron()
    if for_models and not (uses_transformer_engine() and find_spec("mamba_ssm")):
        described += _apply(cpu_patches.PLAIN_MAMBA)
    version = import_module("megatron.core.package_info").__version__
    if Version(Version(version).base_version) < Version(oldest):
        raise Unsupported(
            f"{job.target} needs megatron-core {oldest} or later, and this is {version}. "
            "Pin one: --with megatron-core==VERSION."
        )
    if checkout:
        described += cpu_patches.for_dataset_helpers()
    import_module("megatron.core.datasets.helpers")
    if job.layout.cp > 1:
        described += cpu_patches.for_thd_cut()
    if for_models:
        described += cpu_patches.for_megatron_models()
    if for_models and not uses_transformer_engine():
        described += (cpu_patches.PLAIN_ATTENTION, *_apply(cpu_patches.PLAIN_NORM))
    return {"megatron-core": version} | versions("torch"), described


def uses_transformer_engine() -> bool:
    return not device.on_cpu() and find_spec("transformer_engine") is not None


@cache
def _apply(description: str) -> tuple[str]:
    _KERNELS[description]()
    return (description,)


def import_sft_dataset() -> bool:
    """False before 0.17.0, whose wheels are the first to hold megatron.training."""
    try:
        import_module("megatron.training.datasets.sft_dataset")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        return False
    return True


def megatron_setup(described: tuple[str, ...]) -> tuple[Recipe, ...]:
    if device.as_on_gpu():  # A script runs on the CPU.
        described = (cpu_patches.CUDA_IS_CPU, *described)
    calls = [
        _KERNELS.get(text) or next(iter(cpu_patches.setup([text])), None) for text in described
    ]
    return (Recipe.of(cpu_patches.add_typing_override), *filter(None, calls))
