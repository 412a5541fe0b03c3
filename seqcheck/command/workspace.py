"""The scratch folder of one run of a command: its model, its data and the observer's events."""

import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqcheck.command import reward
from seqcheck.command.customizing import REHEARSAL
from seqcheck.command.event_files import Events
from seqcheck.command.inputs import GeneratedFiles
from seqcheck.core.errors import CannotCheck
from seqcheck.environments.building import Environment
from seqcheck.observer.startup import VARIABLE
from seqcheck.sandbox import linux
from seqcheck.stand_ins.gpu import nvidia_smi
from seqcheck.trace.vocabulary import EOS, PAD

PLACEHOLDERS = ("model", "data", "data_folder", "output")
LARGEST_CONFIG = 16_000_000
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_PLACEHOLDER = re.compile(r"(?<!\$)\{(?:config:([^{}]+)|(data:\w*|\w+))\}")
_SITECUSTOMIZE = """\
from seqcheck_parts.command.customizing import customize

customize({site!r})
"""


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder for all that the command writes: under TMPDIR if set, else on a disk."""
    is_chosen = "TMPDIR" in os.environ or sys.platform != "linux"
    on_disk = None
    if not is_chosen and linux.is_in_memory(Path(tempfile.gettempdir()), linux.mounts()):
        on_disk = "/var/tmp" if os.access("/var/tmp", os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="seqcheck-", dir=on_disk, ignore_cleanup_errors=True)


def sees_gpus(device: str | None) -> bool:
    return any(map(os.path.exists, _GPU_DEVICES)) if device is None else device != "cpu"


def files_named(words: Sequence[str], folder: Path) -> list[Path]:
    """Return the files that a command's words name, as scripts or as configs."""
    configs = [folder / m[1] for word in words for m in _PLACEHOLDER.finditer(word) if m[1]]
    inside = [file for path in configs if os.path.isdir(path) for file in sorted(path.iterdir())]
    names = dict.fromkeys(name for word in words for name in (word, word.rpartition("=")[2]))
    paths = (*(folder / name for name in names), *configs, *inside)
    return [p for p in paths if os.path.isfile(p) and p.stat().st_size <= LARGEST_CONFIG]


class Workspace:
    """Fills in a command's placeholders, and gives it its environment.

    `values` are further placeholders. After `steps` steps the observer stops the command.
    """

    def __init__(
        self, folder: Path, inputs: GeneratedFiles, values: Mapping[str, str], steps: int | None
    ) -> None:
        self.folder = folder
        self.inputs = inputs
        self._site = folder / "site"
        self.events = Events(folder / "events")
        self._runs = 0
        data = inputs.path_of("jsonl")
        output = folder / "output"
        paths = (inputs.model, data, data.parent, output)
        self._values = {
            "reward": "seqcheck_reward.reward",
            "teacher": str(inputs.teacher),
            **values,
            **dict(zip(PLACEHOLDERS, map(str, paths), strict=True)),
        }
        self._steps = steps
        self.named: set[str] = set()
        """The placeholders that have been filled in."""
        for each in (self._site, output):
            each.mkdir(exist_ok=True)
        (self._site / "seqcheck_reward.py").symlink_to(reward.__file__)
        # Under this name, seqcheck's files bring no other package of its environment with them.
        ours = [str(Path(__file__).parents[1])]
        (self._site / "seqcheck_parts.py").write_text(f"__path__ = {ours!r}")
        (self._site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(site=str(self._site)))

    @property
    def names_records(self) -> bool:
        return not self.named.isdisjoint(("data", "data_folder"))

    def filled(self, words: Sequence[str]) -> list[str]:
        words = [_PLACEHOLDER.sub(self._value, word) for word in words]
        # `env PYTHONPATH=src python train.py` would leave the observer out.
        return [re.sub("^PYTHONPATH=", lambda m: f"{m[0]}{self._site}:", word) for word in words]

    def _value(self, found: re.Match[str]) -> str:
        if found[1]:
            return str(self._copy(Path(found[1])))
        name, has_form, form = found[2].partition(":")
        self.named.add(name)
        return str(self.inputs.path_of(form)) if has_form else self._values.get(name, found[0])

    def _copy(self, path: Path) -> Path:
        """Copy a config, or the files directly in a folder, with placeholders filled in."""
        home = Path(tempfile.mkdtemp(prefix="config-", dir=self.folder))
        try:
            given = path.expanduser()
            files = [f for f in given.iterdir() if f.is_file()] if given.is_dir() else [given]
            if sum(file.stat().st_size for file in files) > LARGEST_CONFIG:
                raise CannotCheck(f"The config {path} is past the limit of 16 MB.")
            for file in files:
                with file.open(errors="surrogateescape", newline="") as source:
                    text = source.read(LARGEST_CONFIG)
                text = _PLACEHOLDER.sub(lambda m: m[0] if m[1] else self._value(m), text)
                (home / file.name).write_text(text, errors="surrogateescape", newline="")
        except OSError as error:
            raise CannotCheck(f"Cannot read the config {path}: {error.strerror}.") from None
        return home if given.is_dir() else home / given.name

    def variables(
        self,
        environment: Environment,
        device: str | None,
        gpus: int | None,
        events: Events,
        **observer: Any,
    ) -> dict[str, str]:
        """Return the command's environment variables.

        `device` and `gpus` are as in `run`, and `observer` has more of the observer's settings.
        """
        of_device = {
            "cpu": {"CUDA_VISIBLE_DEVICES": ""},
            "rehearsal": {REHEARSAL: json.dumps({"folder": str(events.folder), "gpus": gpus})},
        }
        inherited = dict(os.environ)
        if device == "rehearsal":  # It is about this machine's real GPUs.
            inherited.pop("CUDA_VISIBLE_DEVICES", None)
        paths = (self._site, environment.overlay, os.environ.get("PYTHONPATH"))
        # `trl` and `torchrun` are found even if seqcheck's environment was not activated.
        ours = str(Path(sys.executable).parent)
        programs = [*os.get_exec_path(), ours]
        if device == "rehearsal":
            programs.insert(0, str(self._with_nvidia_smi(gpus or 1)))
        if environment.overlay:  # It was built for this Python.
            programs[:0] = [str(environment.overlay / "bin"), ours]
        arguments = {
            "folder": str(events.folder),
            "steps": self._steps,
            "end_ids": [PAD, EOS],
            "inputs": [str(self.inputs.folder)] if self.named & {*PLACEHOLDERS[:-1]} else [],
            "wants_text": not self.names_records,
            **observer,
        }
        return {
            # Threads that spin slow a tiny model many times over, when the cores are shared.
            **({"OMP_WAIT_POLICY": "PASSIVE"} if self.names_records else {}),
            **inherited,
            **of_device.get(device or "", {}),
            **environment.variables(on_gpu=sees_gpus(device)),
            **{f"SEQCHECK_{name.upper()}": self._values[name] for name in PLACEHOLDERS},
            # Otherwise every run would leave its records in the user's cache.
            **({"HF_DATASETS_CACHE": str(self.folder / "cache")} if self.names_records else {}),
            VARIABLE: json.dumps(arguments),
            reward.FOLDER: str(events.folder),
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "PYTHONUNBUFFERED": "1",
            "PATH": os.pathsep.join(programs),
        }

    def _with_nvidia_smi(self, gpus: int) -> Path:
        """Return a folder with an `nvidia-smi`, by which launch scripts count GPUs."""
        program = self.folder / "programs" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        words = shlex.join([sys.executable, "-I", "-S", nvidia_smi.__file__, str(gpus)])
        program.write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        program.chmod(0o755)
        return program.parent

    def new_events(self, kind: str) -> Events:
        """Return an empty place for a run's events. That of the kind's run before is removed."""
        shutil.rmtree(self.folder / kind, ignore_errors=True)
        self._runs += 1
        return Events(self.folder / kind / str(self._runs))

    def clear_output(self, but: Iterable[str] = ()) -> None:
        """Empty `{output}`, but for what was there when these snapshots were taken."""
        files = (Path(f"{prefix}.snapshot") for prefix in but)
        kept = {Path(path) for file in files for path in json.loads(file.read_text())["output"]}
        for path in sorted(Path(self._values["output"]).rglob("*"), reverse=True):
            if path not in kept:
                with suppress(OSError):
                    path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
