"""Tells from a config's keys which trainer it is for, and refuses other trainers' configs."""

import ast
import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import fields
from functools import cache
from importlib import import_module, resources
from pathlib import Path
from typing import Any

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.preflighting.config.removed_keys import BY_KIND

NAMES = {
    "sft": "SFT",
    "dpo": "DPO",
    "reward": "Reward",
    "kto": "KTO",
    "grpo": "GRPO",
    "rloo": "RLOO",
}
"""The prefix of each kind's classes in TRL. Of kinds that fit a job equally, the first is taken."""
SAMPLING = ("grpo", "rloo")
_FRAMEWORKS = {
    "LLaMA-Factory": ("llamafactory-cli train {}", "stage finetuning_type cutoff_len dataset_dir"),
    "Axolotl": ("axolotl train {}", "base_model sequence_len micro_batch_size sample_packing"),
    "ms-swift": ("swift sft {}", "model dataset train_type tuner_type"),
    "torchtune": ("tune run RECIPE --config {}", "checkpointer tokenizer metric_logger"),
    "LitGPT": ("litgpt finetune --config {}", "checkpoint_dir out_dir train"),
    "verl": ("python -m MODULE --config-name {}", "actor_rollout_ref trainer data algorithm"),
}
"""Each framework's command, and some of its keys. A config with two of those keys is for it."""


def trl_class(kind: str, part: str) -> Any:
    return getattr(import_module("trl"), NAMES[kind] + part)


@cache
def hints_of(kind: str) -> dict[str, Any]:
    """Return the type of each key that `trl KIND` takes."""
    import trl

    own = trl_class(kind, "Config")
    classes = [trl.ScriptArguments, trl.ModelConfig, trl.DatasetMixtureConfig, own]
    if kind in SAMPLING:
        classes.append(
            getattr(import_module(f"trl.scripts.{kind}"), f"{NAMES[kind]}ScriptArguments")
        )
    return {field.name: field.type for each in classes for field in fields(each)}


def run_command(command: str, path: Path) -> str:
    """Return the preflight of the command, for a job whose config alone cannot be checked."""
    return f"seqcheck preflight --data YOUR_DATA -- {command.format(shlex.quote(str(path)))}"


def kinds_of(path: Path, given: Mapping[str, Any], chosen: str | None) -> tuple[str, ...]:
    """Return the kinds that fit the keys best. The data's columns later choose among them."""
    if chosen:
        if chosen.lower() not in NAMES:
            raise unknown("trainer", chosen, NAMES)
        return (chosen.lower(),)
    _refuse_other_frameworks(path, given)
    takes = {kind: {*hints_of(kind), *BY_KIND[kind]} for kind in NAMES}
    telling = given.keys() - set.intersection(*takes.values())
    taken = {kind: telling & keys for kind, keys in takes.items()}
    for kind in SAMPLING:
        own_keys = taken[kind].difference(*(takes[k] for k in NAMES if k not in SAMPLING))
        if not _are_distinctive(own_keys):
            del taken[kind]
    most = max(map(len, taken.values()))
    known = set().union(*taken.values())
    if telling - known:
        _refuse_other_trainers(path, telling, most)
    kinds = tuple(kind for kind in taken if len(taken[kind]) == most)
    other = min(filter(_is_current, known - taken[kinds[0]]), default=None)
    if other and (rivals := [kind for kind in kinds if other in taken[kind]]):
        own = min(taken[kinds[0]] - taken[rivals[0]])
        ours, theirs = (
            " or ".join(NAMES[kind] for kind in takes if key in takes[kind]) for key in (own, other)
        )
        raise CannotCheck(
            f"The TRL config {path} has {own}, which only {ours} takes, and {other}, which only "
            f"{theirs} takes."
        )
    if kinds[0] not in SAMPLING:
        kinds = tuple(kind for kind in kinds if kind not in SAMPLING)
    if str(given.get("lora_task_type")).upper() == "SEQ_CLS" and "reward" in kinds:
        return ("reward",)
    return kinds


def _are_distinctive(keys: Iterable[str]) -> bool:
    """False if all are single words, such as `temperature`, which a user's script may well have."""
    return "_" in "".join(keys)


def _is_current(key: str) -> bool:
    """True if one of the trainers that preflight runs takes the key in the installed release."""
    return any(key in hints_of(kind) for kind in NAMES)


def named_in(path: Path, given: Mapping[str, Any]) -> str | None:
    """Return the one trainer that the config's file name, output folder and run name mention.

    That decides between trainers that take the same keys and the same data.
    """
    names = f"{path.stem} {Path(str(given.get('output_dir'))).name} {given.get('run_name')}"
    words = {{"rm": "reward"}.get(word, word) for word in re.findall("[a-z]+", names.lower())}
    found = words & {*NAMES.keys() - {"sft"}, "orpo", "cpo", "simpo", "bco"}
    return found.pop() if len(found) == 1 else None


def trl_folder() -> Path:
    return Path(str(resources.files("trl")))


def _has_command(name: str) -> bool:
    return (trl_folder() / f"scripts/{name.lower()}.py").is_file()


def other_trainer(path: Path, name: str, why: str) -> CannotCheck:
    """Return the error for a job of a TRL trainer that preflight cannot run."""
    command = f"trl {name.lower()}" if _has_command(name) else "python YOUR_SCRIPT.py"
    return CannotCheck(
        f"{path} is for {name}, since {why}. --config takes {', '.join(NAMES.values())} jobs; "
        f"if it is one of those, say which with --trainer. Otherwise give its command:\n"
        f"  {run_command(command + ' --config {}', path)}"
    )


def _refuse_other_frameworks(path: Path, given: Mapping[str, Any]) -> None:
    for name, (command, keys) in _FRAMEWORKS.items():
        found = sorted(given.keys() & keys.split())
        # A user's own script may have such keys too, beside TRL's way to name the data.
        is_for_trl = "model_name_or_path" in given and given.keys() & {"dataset_name", "datasets"}
        if found[1:] and not is_for_trl:
            raise CannotCheck(
                f"{path} is a config of {name}, not of TRL: it has {', '.join(found)}. "
                f"Give preflight its command:\n  {run_command(command, path)}"
            )


def _refuse_other_trainers(path: Path, telling: set[str], to_beat: int) -> None:
    others = _other_trainers()
    # Of those that fit equally: one that has a command, and then the one with the fewest keys.
    name = min(
        others,
        key=lambda n: (-len(telling & others[n]), not _has_command(n), len(others[n])),
    )
    found = telling & others[name]
    own = sorted(key for key in found if not _is_current(key))
    if len(found) > to_beat and _are_distinctive(own):
        raise other_trainer(path, name, f"it has {', '.join(own[:4])}")


@cache
def _other_trainers() -> dict[str, set[str]]:
    """Return the keys of TRL's other trainers, read from source, since importing takes seconds."""
    root = trl_folder()
    found = {}
    for pattern in ("trainer/*_config.py", "experimental/*/*_config.py"):
        for file in sorted(root.glob(pattern)):
            script = root / "scripts" / file.name.replace("_config", "")
            classes = [
                node
                for source in filter(Path.is_file, (file, script))
                for node in ast.parse(source.read_bytes()).body
                if isinstance(node, ast.ClassDef)
            ]
            keys = {
                ast.unparse(line.target)
                for each in classes
                for line in each.body
                if isinstance(line, ast.AnnAssign)
            }
            for each in classes:
                if each.name.endswith("Config") and each.bases:
                    base = ast.unparse(each.bases[0]).removesuffix("Config")
                    inherited = hints_of("sft") if base == "SFT" else ()
                    found[each.name.removesuffix("Config")] = {*keys, *inherited}
    return {name: keys for name, keys in found.items() if name not in (*NAMES.values(), "_Base")}
