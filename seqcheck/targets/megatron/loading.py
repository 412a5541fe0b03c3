"""Imports Megatron on a CPU, from a wheel or from a checkout."""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from packaging.version import Version

from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.observation import Recipe
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.megatron.releases import TRAINING_PACKAGE, has_trait


def checkout_of(job: Job) -> Path | None:
    """Return the Megatron-LM checkout that the job names, or None."""
    if "checkout" not in job.settings:
        return None
    folder = Path(str(job.settings["checkout"])).expanduser().resolve()
    if not (folder / "megatron" / "core").is_dir():
        raise CannotCheck(f"{folder} is no Megatron-LM checkout: it has no megatron/core.")
    return folder


def script_of(job: Job) -> Path | None:
    """Return the entry script of the job's checkout, or None if the job names no checkout."""
    folder = checkout_of(job)
    return folder and folder / str(job.settings.get("script", "pretrain_gpt.py"))


def import_megatron(
    job: Job, oldest: str, *, for_models: bool = False
) -> tuple[dict[str, str], tuple[str, ...]]:
    """Apply Megatron's stand-ins and import it. Return its versions, and those stand-ins.

    A release before `oldest` is unsupported.
    """
    checkout = checkout_of(job)
    if checkout and str(checkout) not in sys.path:
        sys.path.insert(0, str(checkout))
    described = cpu_patches.for_megatron()
    if for_models and not (uses_transformer_engine() and find_spec("mamba_ssm")):
        described += cpu_patches.apply(cpu_patches.PLAIN_MAMBA)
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
        if not uses_transformer_engine():
            described += (cpu_patches.PLAIN_ATTENTION, *cpu_patches.apply(cpu_patches.PLAIN_NORM))
    if has_trait(TRAINING_PACKAGE):
        import_module("megatron.training.datasets.sft_dataset")
    return {"megatron-core": version} | versions("torch"), described


def uses_transformer_engine() -> bool:
    return not device.on_cpu() and find_spec("transformer_engine") is not None


def megatron_setup(described: tuple[str, ...]) -> tuple[Recipe, ...]:
    """Return the calls that a script makes before it imports Megatron."""
    if device.as_on_gpu():  # A script runs on the CPU.
        described = (cpu_patches.CUDA_IS_CPU, *described)
    return (Recipe.of(cpu_patches.add_typing_override), *cpu_patches.setup(described))
