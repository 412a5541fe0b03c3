"""Applies the batch rules to one real batch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import TOKENS
from seqcheck.core.policy import Policy
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import results_of
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.untraced import Context, read_untraced

BLANK = Result(target="batch", rule="no-crash", status="passed")


def check_batch(
    batch: Mapping[str, Any],
    *,
    model: Any = None,
    policy: Policy | None = None,
    sharded: bool | None = None,
    pad_token_id: int | None = None,
) -> Report:
    """Judge the arguments of one forward call. Findings raise nothing until `raise_for_failures`.

    `model` tells which attention backend reads them and whether its cache is on; without it, sdpa
    is assumed. `sharded` says whether the batch is one rank's CP or SP shard. By default it may
    be one if its labels are already shifted. `pad_token_id` helps where there is no mask.
    """
    if not isinstance(batch, Mapping):
        raise CannotCheck(
            f"check_batch takes a mapping with input_ids, not a {type(batch).__name__}."
        )
    evidence = evidence_of(batch, model, context_of(policy, sharded, pad_token_id))
    return Report(results=tuple(results_of(evidence, all_rules(), BLANK)))


def context_of(policy: Policy | None, sharded: bool | None, pad_token_id: int | None) -> Context:
    if not isinstance(policy, Policy | None):
        raise CannotCheck(f"policy must be a seqcheck.Policy, not a {type(policy).__name__}.")
    return Context(
        policy=policy or Policy(), sharded=sharded, pad_token_id=pad_token_id, attention=None
    )


def has_tokens(batch: Mapping[str, Any]) -> bool:
    return any(str(key).endswith(TOKENS.keys) for key in batch)


def evidence_of(batch: Mapping[str, Any], model: Any, context: Context) -> list[object]:
    """Return the batch's grids of tokens, or else what keeps its fields from forming any."""
    if not has_tokens(batch):
        keys = f", only {', '.join(map(str, batch))}" if batch else ""
        raise CannotCheck(f"The batch has no input_ids or tokens{keys}.")
    context = replace(context, attention=_attention(batch, model), cache=_caches(batch, model))
    try:
        return [part for part in read_untraced(batch, context) if part.tokens.size]
    except Misaligned as problem:
        return [problem]


def text_config(model: Any) -> Any:
    """Return the config of a transformers model, from under DDP's or DeepSpeed's wrapper too."""
    while not hasattr(getattr(model, "config", None), "get_text_config"):
        if not hasattr(model, "module"):
            return None
        model = model.module
    return model.config.get_text_config()


def _attention(batch: Mapping[str, Any], model: Any) -> str | None:
    """Return the attention backend that must isolate the batch's documents, if one is known."""
    # A dense mask separates the documents by itself.
    mask = batch.get("attention_mask")
    if mask is not None and not isinstance(mask, list) and getattr(mask, "ndim", 4) > 2:
        return None
    if model is None:
        return "sdpa" if "input_ids" in batch else None
    return getattr(text_config(model), "_attn_implementation", None)


def _caches(batch: Mapping[str, Any], model: Any) -> bool:
    """True if the model will keep a cache of keys and values in this call."""
    if any(batch.get(key) is not None for key in ("past_key_values", "cache")):
        return True
    wanted = batch.get("use_cache")
    if wanted is None:
        wanted = getattr(text_config(model), "use_cache", False)
    # transformers turns the cache off while it recomputes activations.
    return bool(wanted) and not (
        model is not None
        and any(m.training and getattr(m, "gradient_checkpointing", False) for m in model.modules())
    )
