"""What is particular to a GRPO or RLOO job, whose data are only prompts."""

import re
from collections.abc import Mapping
from importlib import import_module
from inspect import getsource
from typing import Any

from seqcheck.core.layout import Layout
from seqcheck.preflighting.config import TrlConfig
from seqcheck.preflighting.problems import Problems
from seqcheck.trace.vocabulary import IGNORE

_PER_DEVICE = ("per_device_train_batch_size", "per_device_eval_batch_size")


def for_one_rank(
    kind: str, config: TrlConfig, layout: Layout, problems: Problems
) -> dict[str, Any]:
    """The batch sizes of all ranks together. It is those that must divide into whole groups."""
    _check_rewards(kind, config, problems)
    ranks = layout.dp * _ranks_lacking(kind, config.entries, layout, problems)
    return {name: (config.entries.get(name) or 8) * ranks for name in _PER_DEVICE}


def _check_rewards(kind: str, config: TrlConfig, problems: Problems) -> None:
    entries = config.entries
    names = entries.get("reward_funcs") or []
    known = re.findall(
        r'"(\w+_reward|\w+_punishment)":', getsource(import_module(f"trl.scripts.{kind}"))
    )
    unknown = [
        str(n)
        for n in ([names] if isinstance(names, str) else names)
        if n not in known and "." not in str(n)
    ]
    if unknown and not config.foreign:
        problems.stop(
            "reward function",
            f"`trl {kind}` has no reward function {unknown[0]!r}. It has {', '.join(known)}, and "
            "takes your own as module.function.",
        )
    elif not (names or entries.get("reward_model_name_or_path") or config.foreign):
        problems.stop("reward function", "The job has no reward_funcs and no reward model.")


def _ranks_lacking(
    kind: str, entries: Mapping[str, Any], layout: Layout, problems: Problems
) -> int:
    """If no ranks are given, by how much to multiply them so that the rest can be checked."""
    group = entries.get("num_generations") or (8 if kind == "grpo" else 2)
    steps = entries.get("steps_per_generation") or entries.get("gradient_accumulation_steps") or 1
    size = (entries.get(_PER_DEVICE[0]) or 8) * layout.dp * steps
    if layout.dp > 1 or entries.get("generation_batch_size") or not size % group:
        return 1
    problems.warn(
        "ranks unknown",
        f"On one rank a generation batch has {size} completions, which is no multiple of "
        f"num_generations={group}, and TRL would stop. Give the job's ranks with --accelerate.",
    )
    return int(group)


def tokenised(dataset: Any, tokenizer: Any, args: Any, processes: Any) -> Any:
    """These trainers tokenise each prompt as they generate, in this way."""
    options = (getattr(args, "chat_template_kwargs", None) or {}) | {"add_generation_prompt": True}

    def tokenise(row: dict[str, Any]) -> dict[str, Any]:
        if isinstance(row["prompt"], str):
            ids = tokenizer(row["prompt"])["input_ids"]
        else:
            ids = tokenizer.apply_chat_template(row["prompt"], return_dict=True, **options)[
                "input_ids"
            ]
        return {"input_ids": ids, "labels": [IGNORE] * len(ids), "chat_template_kwargs": options}

    return dataset.map(tokenise, num_proc=processes)


def no_reward(completions: list[Any], **_: Any) -> list[float]:
    """The trainer needs one to be built. Nothing is generated."""
    return [0.0] * len(completions)
