"""Loads a user's tokenizer, template and model config, and checks LoRA settings against the model.

No weights are loaded.
"""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from seqcheck.core.errors import CannotCheck
from seqcheck.core.explain import listed
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.diagnosis import library_said
from seqcheck.targets.transformers.templates import stop_settings
from seqcheck.trace.chats import stop_ids

_TOKEN_ROWS = re.compile(r"\b(lm_head|embed_(tokens|in|out)|(word_)?embeddings?|wte|output)\b")
# PEFT maps these names to the parameters that hold all of a layer's experts.
_IN_FUSED_EXPERTS = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")


def tokenizer(config: TrlConfig, given: Any, trust_remote_code: bool, is_chat: bool) -> Any:
    """Load the job's tokenizer. Raise if the job's template is absent or needs remote code.

    A `chat_template` in the config is set on the tokenizer, as alignment-handbook does. The
    config's `chat_template_path` is set to where the file was found.
    """
    loaded = _load_tokenizer(config, given, trust_remote_code)
    inline = config.foreign.get("chat_template")
    if _is_a_template(config.get("chat_template_path")):
        inline = config.pop("chat_template_path")
        config.inspection.stop(
            "template as a path",
            "chat_template_path holds a template, and TRL takes it for the name of a tokenizer. "
            "Save it as a .jinja file, and give that file's path.",
        )
    if _is_a_template(inline):
        loaded = copy.deepcopy(loaded)
        loaded.chat_template = inline
    if name := config.get("chat_template_path"):
        path = config.find(name)
        config["chat_template_path"] = str(path)
        if path.suffix not in (".jinja", ".j2"):
            _load_tokenizer(config, str(path), trust_remote_code=False)
        elif not path.is_file():
            raise CannotCheck(f"There is no file {name}, which is the config's chat_template_path.")
    elif is_chat and not getattr(loaded, "chat_template", None):
        raise CannotCheck(
            "The data is conversational, and the tokenizer has no chat template. Set "
            "chat_template_path in the config, or name another --tokenizer."
        )
    return loaded


def _load_tokenizer(config: TrlConfig, given: Any, trust_remote_code: bool) -> Any:
    """Load the tokenizer that is `given`, or else the model's.

    Only the caller can allow remote code, since a config that allows it may be someone else's.
    """
    if given is not None and not isinstance(given, str | Path):
        return given
    name = given or _model_name(config)
    if not name:
        raise CannotCheck(f"{config.path} has no model_name_or_path. Give --tokenizer NAME.")
    revision = None if given else config.get("model_revision")
    try:
        return transformers.AutoTokenizer.from_pretrained(
            name, revision=revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:
        remedy = "Name a folder or a hub model with --tokenizer."
        if "trust_remote_code" in str(error):
            remedy = "It comes with code of its own. If you trust that, pass --trust-remote-code."
        message = f"Cannot load the tokenizer {name}. {remedy} {library_said(error)}"
        raise CannotCheck(message) from None


def whole_config(config: TrlConfig) -> Any:
    """Return the model's config, or None if it cannot be loaded."""
    why = "the config names none"
    if name := _model_name(config):
        with suppress(Exception):
            revision = config.get("model_revision")
            return transformers.AutoConfig.from_pretrained(
                name, revision=revision, trust_remote_code=False
            )
        why = f"the config of {name} cannot be loaded, or needs code of its own"
    config.inspection.not_checked(f"your model's architecture, since {why}: a tiny Llama ran")
    return None


def stops(config: TrlConfig, loaded: Any) -> frozenset[int]:
    """Return the ids at which the model stops generating, before TRL changes the tokenizer."""
    name = _model_name(config)
    settings = stop_settings(name, config.get("model_revision")) if name else ()
    return stop_ids(loaded, *settings)


def _is_a_template(text: object) -> bool:
    return isinstance(text, str) and ("{%" in text or "{{" in text)


def _model_name(config: TrlConfig) -> str | None:
    name = config.get("model_name_or_path")
    return str(config.find(name)) if name else None


def trains_token_rows(names: Iterable[str]) -> bool:
    """True if any of these modules or parameters is the embedding or the head."""
    return any(_TOKEN_ROWS.search(name) for name in names)


def check_lora(config: TrlConfig, whole_config: Any) -> None:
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
