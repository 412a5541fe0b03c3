"""Finds a tiny form, which runs, of any causal architecture of transformers, multimodal or not."""

import json
from collections.abc import Iterator
from functools import cache
from typing import Any

from seqcheck.core.errors import Unsupported
from seqcheck.tiny.config_sizes import Tokens, sizes_to_try
from seqcheck.tiny.models import VOCABULARY, fixed_seed, model_of, tiny_model
from seqcheck.trace.vocabulary import BOS, EOS, FIRST_TRACED, PAD, UNK

MOST_PARAMETERS = 6_000_000
_TOKENS = Tokens(VOCABULARY, {"pad": PAD, "bos": BOS, "eos": EOS}, UNK)


@cache
def tiny_architecture(model_type: str, heads: int) -> str | None:
    """Return the `architecture` to give `tiny_model`: a text model of the tiny Llama's size."""
    if model_type == "llama":
        return None
    architecture = shrunk(model_type, heads=heads, text_only=True)
    model = tiny_model(heads=heads, architecture=architecture)
    # Measuring a step needs the update of every weight, and the base model's hidden states.
    if model.base_model is model or not all(w.requires_grad for w in model.parameters()):
        raise Unsupported(
            f"A trainer's steps cannot be measured on {model_type}: it has frozen weights, or no "
            "base model."
        )
    return architecture


def model_types() -> list[str]:
    """Return this release's types of causal model: for text alone, and multimodal."""
    from transformers.models.auto import modeling_auto

    tasks = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "MULTIMODAL_LM", "VISION_2_SEQ")
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES", ()) for task in tasks)
    return sorted(set().union(*mappings))


def shrunk(
    model_type: str, own: dict[str, Any] | None = None, *, heads: int = 4, text_only: bool = False
) -> str:
    """Return the type and sizes of a tiny model that runs, as JSON, or raise `Unsupported`.

    `own` is a user's config, as a dict.
    """
    errors = []
    try:
        for sizes in _candidates(model_type, own, heads, text_only):
            try:
                architecture = json.dumps(sizes)
                _prove(architecture)
                return architecture
            except Exception as error:
                errors.append(error)
    except Exception as error:
        errors.append(error)
    reason = " ".join(str(errors[0]).split())[:160]
    raise Unsupported(f"No tiny model of type {model_type} can be built: {reason}")


def _candidates(
    model_type: str, own: dict[str, Any] | None, heads: int, text_only: bool
) -> Iterator[dict[str, Any]]:
    """Yield the sizes to try.

    A multimodal model is tried whole. Its text model may stand for it if that is what was asked
    for, if the config is a user's, or if `AutoModelForCausalLM` loads the type.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    whole = AutoConfig.for_model(**(own or {}) | {"model_type": model_type})
    text = whole if whole.is_encoder_decoder else whole.get_text_config()
    configs = [text, whole] if text_only else [whole, text]
    if text is whole or not (text_only or own or type(whole) in MODEL_FOR_CAUSAL_LM_MAPPING):
        configs = [whole]
    for config in configs:
        for sizes in sizes_to_try(config, heads, is_default=own is None, tokens=_TOKENS):
            yield sizes | {"model_type": config.model_type}


@fixed_seed()
def _prove(architecture: str) -> None:
    """Raise unless the model is small, gives logits for each token, and is deterministic."""
    import torch

    with torch.device("meta"):
        size = model_of(architecture).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    model = model_of(architecture)
    ids = torch.arange(FIRST_TRACED, FIRST_TRACED + 8)[None]
    with torch.no_grad():
        # A model that keeps a state from call to call shows it after a batch of another size.
        one, _, other = (
            model(input_ids=ids.repeat(rows, 1), use_cache=False).logits for rows in (1, 2, 1)
        )
    if one.shape[:-1] != ids.shape:
        raise ValueError("it does not give one row of logits for each token")
    if not torch.equal(one, other):
        raise ValueError("two passes over the same tokens differ")
