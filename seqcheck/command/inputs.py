"""The generated files that a command is given: its model, its teacher and its records."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from seqcheck.command import data_files, records
from seqcheck.command.settings import PROMPTS, Settings
from seqcheck.core.case import Case
from seqcheck.core.errors import BadSetting, unknown
from seqcheck.environments import activating
from seqcheck.targets import named_templates
from seqcheck.tiny import model_folder, saving
from seqcheck.trace.source import Source

_BUILD_SECONDS = 300
_SAVE = f"import {activating.__name__} as a, {saving.__name__} as s; a.activate(); s.main()"


class GeneratedFiles:
    """Holds one case at a time. `variables` are those under which the command's libraries load."""

    def __init__(
        self, folder: Path, settings: Settings, seed: int, variables: Mapping[str, str]
    ) -> None:
        self.folder = folder
        self.model = folder / "model"
        self.teacher = folder / "teacher"
        self.data = {"jsonl": folder / "data" / "data.jsonl"}
        """The path of each form of the records that the command names."""
        self._settings = settings
        self._seed = seed
        self._variables = variables
        self._chat = _chat_of(settings.template) if settings.template else None
        self._written: list[Path] = []
        self.source: Source

    def path_of(self, form: str) -> Path:
        """Each form has a folder of its own, since a trainer may read all of one."""
        if form not in data_files.WRITERS:
            raise unknown("form of {data}", form, data_files.WRITERS)
        name = "data" if form == "megatron" else f"data.{form}"
        return self.data.setdefault(form, self.folder / f"data-{form}" / name)

    def write(self, case: Case) -> None:
        settings = self._settings
        shutil.rmtree(self.folder, ignore_errors=True)
        self.source = records.source_of(case, settings)
        for form, path in self.data.items():
            path.parent.mkdir(parents=True)
            records.write(self.source, settings, form, path)
        vocabulary = model_folder.vocabulary_for(int(self.source.tokens.max()))
        models = [self.model, self.teacher] if settings.teacher else [self.model]
        for seed, folder in enumerate(models, start=abs(self._seed)):
            if settings.model_type:
                shutil.copytree(self._built(vocabulary, seed), folder)
            else:
                samples = settings.format in PROMPTS or settings.teacher
                model_folder.write_llama(folder, vocabulary, seed, samples=samples)
            model_folder.add_tokenizer(
                folder,
                vocabulary,
                bos=bool(case.options.get("bos", settings.bos)),
                has_pad=bool(case.options.get("pad_token", settings.pad_token)),
                chat=self._chat,
            )
        self._written = [path for path in self.folder.rglob("*") if path.is_file()]
        for path in self._written:
            os.utime(path, (0, path.stat().st_mtime))

    def files_read(self) -> set[Path]:
        """Return the files that have been read since they were written, by their access times."""
        return {path for path in self._written if not path.exists() or path.stat().st_atime}

    def _built(self, vocabulary: int, seed: int) -> Path:
        """Return a folder with a tiny model of the user's type, saved by the command's release."""
        folder = self.folder.with_name(f"built-{vocabulary}-{seed}")
        if not folder.exists():
            words = [self._settings.model_type, vocabulary, seed, folder]
            done = subprocess.run(
                [sys.executable, "-c", _SAVE, *map(str, words)],
                env=os.environ | dict(self._variables),
                capture_output=True,
                text=True,
                timeout=_BUILD_SECONDS,
            )
            if done.returncode:
                why = done.stderr.strip().rpartition("\n")[2]
                raise BadSetting(f"Cannot set model_type={self._settings.model_type}. {why}")
        return folder


def _chat_of(name: str) -> model_folder.ChatForm:
    text = named_templates.named(name).text
    end, rest = named_templates.end_of_answers(name, text)
    if rest:
        raise BadSetting(
            f"Cannot set template={name} for a command. It writes {json.dumps(rest)} after an "
            "answer's end token, which cannot be told from the next record."
        )
    return model_folder.ChatForm(text, end)
