"""Settings that TRL accepts as it reads a config, and stops on only once it has a model."""

import inspect
from collections.abc import Iterator

from seqcheck.preflighting.config import TrlConfig
from seqcheck.preflighting.data_loading import Data
from seqcheck.preflighting.job_kinds import NAMES, trl_class
from seqcheck.preflighting.lora import names_in


def found(kind: str, config: TrlConfig, data: Data | None) -> Iterator[tuple[str, str]]:
    """The cause and the message of each."""
    entries = config.entries
    if entries.get("fp16") and entries.get("bf16"):
        yield "two precisions", "fp16 and bf16 are both true, and transformers takes only one."
    streams = entries.get("streaming" if entries.get("datasets") else "dataset_streaming")
    if streams and entries.get("max_steps", -1) <= 0:
        yield "stream without max_steps", "A stream has no length, so the job needs max_steps."
    source = inspect.getsource(trl_class(kind, "Trainer")) if kind != "sft" else None
    for loss in names_in(entries, "loss_type") if source else ():
        if f'"{loss}"' not in str(source):
            yield "unknown loss", f"{NAMES[kind]}Trainer has no loss_type {loss!r:.40}."
    if entries.get("assistant_only_loss") and data and "conversations" in data.form.types:
        entries["assistant_only_loss"] = False  # So that the rest can be checked.
        yield (
            "ShareGPT with assistant_only_loss",
            "TRL refuses assistant_only_loss on `conversations`. Convert them to `messages`, with "
            "a role of user or assistant, and a content.",
        )
    if config.foreign:
        return  # The user's own script may set PEFT up in its own way.
    due = "SEQ_CLS" if kind == "reward" else "CAUSAL_LM"
    if entries.get("use_peft") and entries.get("lora_task_type", "CAUSAL_LM") != due:
        yield "LoRA task", f"A {NAMES[kind]} job needs lora_task_type: {due}."
    if not entries.get("use_peft") and (entries.get("load_in_4bit") or entries.get("load_in_8bit")):
        yield "quantised without PEFT", "transformers trains a quantised model only with use_peft."
