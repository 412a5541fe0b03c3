"""What the sandbox knows of libraries: where they keep downloads, and what keeps them quiet."""

import os
from collections.abc import Mapping
from pathlib import Path

_OWN_FOLDERS = (
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "TRANSFORMERS_CACHE",
    "HF_ASSETS_CACHE",
    "MODELSCOPE_CACHE",
    "TIKTOKEN_CACHE_DIR",
    "PIP_CACHE_DIR",
)
_BUILD_FOLDERS = (
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "MPLCONFIGDIR",
    "UV_CACHE_DIR",
)


def download_caches(variables: Mapping[str, str]) -> list[Path]:
    """Return the folders to which a command may add files that last."""
    cache = Path(variables.get("XDG_CACHE_HOME") or "~/.cache")
    hugging_face = Path(variables.get("HF_HOME") or cache / "huggingface")
    datasets = Path(variables.get("HF_DATASETS_CACHE") or hugging_face / "datasets")
    folders: list[Path | str] = [
        hugging_face / "hub",
        hugging_face / "assets",
        datasets / "downloads",
        Path(variables.get("TORCH_HOME") or cache / "torch") / "hub",
        cache / "modelscope",
        cache / "pip",
        *filter(None, map(variables.get, _OWN_FOLDERS)),
    ]
    return [Path(os.path.realpath(os.path.expanduser(folder))) for folder in folders]


def offline_trackers(scratch: Path) -> dict[str, str]:
    """Return variables that take trackers offline. A tracker that is refused would stop the job."""
    return {
        "WANDB_MODE": "disabled",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "offline",
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_START_ONLINE": "0",
        "MLFLOW_TRACKING_URI": (scratch / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        # Xet would ask a real hub for permission to write to a repository that was only pretended.
        "HF_HUB_DISABLE_XET": "1",
    }


def builds_in(scratch: Path) -> dict[str, str]:
    """Return variables that send libraries' own files to `scratch`, for a run with no view."""
    folders = {name: str(scratch / name.lower()) for name in _BUILD_FOLDERS}
    return folders | {"TMPDIR": str(scratch), "PYTHONDONTWRITEBYTECODE": "1"}
