"""Loads the small files of a user's model: its tokenizer, template and config, but no weights."""

import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from seqcheck.core.errors import CannotCheck
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.diagnosis import library_said
from seqcheck.targets.transformers.templates import stop_settings
from seqcheck.trace.chats import stop_ids


def tokenizer(config: TrlConfig, given: Any, trust_remote_code: bool) -> Any:
    """Load the tokenizer that is `given`, or else the model's.

    Only the caller can allow remote code, since a config that allows it may be someone else's.
    """
    if given is not None and not isinstance(given, str | Path):
        return given
    name = given or _model_name(config)
    if not name:
        raise CannotCheck(f"{config.path} has no model_name_or_path. Give --tokenizer NAME.")
    revision = None if given else config.entries.get("model_revision")
    try:
        return AutoTokenizer.from_pretrained(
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
    name = _model_name(config)
    why = "the config names none"
    if name:
        with suppress(Exception):
            revision = config.entries.get("model_revision")
            return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        why = f"the config of {name} cannot be loaded, or needs code of its own"
    config.inspection.not_checked(f"your model's architecture, since {why}: a tiny Llama ran")
    return None


def stops(config: TrlConfig, loaded: Any) -> frozenset[int]:
    """Return the ids at which the model stops generating, before TRL changes the tokenizer."""
    name = _model_name(config)
    settings = stop_settings(name, config.entries.get("model_revision")) if name else ()
    return stop_ids(loaded, *settings)


def with_inline_template(config: TrlConfig, loaded: Any) -> Any:
    """Return the tokenizer with the config's `chat_template`, as alignment-handbook sets it."""
    inline = config.foreign.get("chat_template")
    if _is_a_template(config.entries.get("chat_template_path")):
        inline = config.entries.pop("chat_template_path")
        config.inspection.stop(
            "template as a path",
            "chat_template_path holds a template, and TRL takes it for the name of a tokenizer. "
            "Save it as a .jinja file, and give that file's path.",
        )
    if _is_a_template(inline):
        loaded = copy.deepcopy(loaded)
        loaded.chat_template = inline
    return loaded


def _is_a_template(text: object) -> bool:
    return isinstance(text, str) and ("{%" in text or "{{" in text)


def check_template(config: TrlConfig, loaded: Any, chat: bool) -> None:
    """Raise if the job's template is absent or needs remote code. Set its path as it was found."""
    if given := config.entries.get("chat_template_path"):
        path = config.find(given)
        if path.suffix not in (".jinja", ".j2"):
            tokenizer(config, str(path), trust_remote_code=False)
        elif not path.is_file():
            raise CannotCheck(
                f"There is no file {given}, which is the config's chat_template_path."
            )
        config.entries["chat_template_path"] = str(path)
    elif chat and not getattr(loaded, "chat_template", None):
        raise CannotCheck(
            "The data is conversational, and the tokenizer has no chat template. Set "
            "chat_template_path in the config, or name another --tokenizer."
        )


def _model_name(config: TrlConfig) -> str | None:
    name = config.entries.get("model_name_or_path")
    return str(config.find(name)) if name else None
