"""Imports Megatron on a CPU, from a wheel or from a checkout."""

import sys
from importlib import import_module
from pathlib import Path

from packaging.version import Version

from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.observation import Recipe
from seqcheck.targets import device, stand_ins
from seqcheck.targets.driver import Job, versions


def checkout_of(job: Job) -> Path | None:
    if "checkout" not in job.settings:
        return None
    folder = Path(str(job.settings["checkout"])).expanduser().resolve()
    if not (folder / "megatron" / "core").is_dir():
        raise CannotCheck(f"{folder} is no Megatron-LM checkout: it has no megatron/core.")
    return folder


def import_megatron(job: Job, oldest: str) -> tuple[dict[str, str], tuple[str, ...]]:
    """Returns the versions, and the stand-ins that are now in force."""
    checkout = checkout_of(job)
    if checkout and str(checkout) not in sys.path:
        sys.path.insert(0, str(checkout))
    described = stand_ins.for_megatron()
    version = import_module("megatron.core.package_info").__version__
    if Version(Version(version).base_version) < Version(oldest):
        raise Unsupported(
            f"{job.target} needs megatron-core {oldest} or later, and this is {version}. "
            "Pin one: --with megatron-core==VERSION."
        )
    if checkout:
        described += stand_ins.for_dataset_helpers()
    import_module("megatron.core.datasets.helpers")
    return {"megatron-core": version} | versions("torch"), described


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
        described = (stand_ins.CUDA_IS_CPU, *described)
    return (Recipe.of(stand_ins.add_typing_override), *stand_ins.setup(described))
