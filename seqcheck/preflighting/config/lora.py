"""Checks a job's LoRA settings against the modules of its model, built without weights."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import transformers

from seqcheck.core.explain import listed
from seqcheck.preflighting.config.trl_config import TrlConfig

_TOKEN_ROWS = re.compile(r"\b(lm_head|embed_(tokens|in|out)|(word_)?embeddings?|wte|output)\b")
# PEFT maps these names to the parameters that hold all of a layer's experts.
_IN_FUSED_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def trains_token_rows(names: Iterable[str]) -> bool:
    """True if any of these modules or parameters is the embedding or the head."""
    return any(_TOKEN_ROWS.search(name) for name in names)


def check_targets(config: TrlConfig, whole_config: Any) -> None:
    """Note the LoRA settings that PEFT would stop on or ignore."""
    import trl

    inspection = config.inspection
    given = config.names("lora_target_modules")
    saved = config.names("lora_modules_to_save")
    if "use_peft" not in config and (unused := [k for k in config if k.startswith("lora_")]):
        inspection.warn(
            "LoRA unused", f"{unused[0]} is set without use_peft, so all weights train."
        )
    if not config.get("use_peft") or not (given or saved):
        return
    # TRL passes some lone names on as a string, which PEFT reads as a regular expression.
    targets = trl.ModelConfig(lora_target_modules=given).lora_target_modules
    if (model := _without_weights(whole_config)) is None:
        inspection.not_checked("lora_target_modules, since the model's modules could not be listed")
        return
    layers = dict(model.named_modules())
    modules = list(layers)
    if any(".experts." in name for name, _ in model.named_parameters()):
        modules += [f"experts.{name}" for name in _IN_FUSED_EXPERTS]
    if lacking := [name for name in saved if not any(m.endswith(name) for m in modules)]:
        message = f"In lora_modules_to_save, {lacking[0]!r} matches no module, so it saves nothing."
        inspection.warn("saved module unused", message)
    if targets == "all-linear" or not given:
        return
    try:
        if isinstance(targets, str):
            matches = {targets: re.compile(targets).fullmatch}
        else:
            matches = {name: re.compile(rf"(.*\.)?{re.escape(name)}").fullmatch for name in given}
    except re.error as error:
        inspection.stop("LoRA targets", f"lora_target_modules is no regular expression: {error}.")
        return
    unmatched = [name for name, match in matches.items() if not any(map(match, modules))]
    linear = (torch.nn.Linear, transformers.Conv1D)
    leaves = (n.rpartition(".")[2] for n, m in layers.items() if isinstance(m, linear))
    message = (
        f"In lora_target_modules, {listed(map(repr, unmatched))} matches no module of this "
        f"{whole_config.model_type}. Its linear layers are {listed(leaves, 16)}."
    )
    blocks = [name for name, module in layers.items() if [*module.children()]]
    if block := next((b for b in blocks if any(match(b) for match in matches.values())), None):
        inspection.stop(
            "LoRA targets", f"lora_target_modules matches {block}, which is no single layer."
        )
    elif len(unmatched) == len(matches) and not config.get("lora_target_parameters"):
        inspection.stop("LoRA targets", f"{message}\nPEFT stops when no target matches.")
    elif unmatched:
        inspection.warn("LoRA target unused", f"{message}\nPEFT adapts the rest, and says nothing.")


def _without_weights(config: Any) -> Any:
    for name in (*(getattr(config, "architectures", None) or ()), "AutoModelForCausalLM"):
        # The class may need code of its own, or a package that is absent.
        with suppress(Exception), torch.device("meta"):
            cls = getattr(transformers, name)
            return getattr(cls, "from_config", cls)(config)
    return None
