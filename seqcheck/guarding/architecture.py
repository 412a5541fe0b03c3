"""Judges whether a job's architecture isolates packed documents, given its boundary fields."""

import json
from collections.abc import Container
from dataclasses import replace
from typing import Any

import torch

from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.core.step import Step
from seqcheck.guarding.check_batch import BLANK
from seqcheck.guarding.tiny_copy import probe_of
from seqcheck.rules.documents_isolated import documents_isolated
from seqcheck.rules.tally import results_of
from seqcheck.targets.trainer.attention import FLASH

RULE = documents_isolated.id
NEEDS_KERNELS = "needs GPU kernels"
_KEYS = {"position_ids": "position_ids", "cu_seq_lens_q": "cu_seq_lens", "seq_idx": "seq_idx"}
# Flex attention is given the same mask as sdpa.
_ON_CPU = {"sdpa": "sdpa", "eager": "eager", "flex_attention": "sdpa"}
_STOCK = ("transformers", "torch", "peft", "accelerate", "deepspeed", "trl", "bitsandbytes")


def boundaries_in(keys: Container[str]) -> tuple[str, ...]:
    """Return the kinds of boundary that a batch with these keys gives its model."""
    return tuple(_KEYS[key] for key in _KEYS if key in keys)


def isolation(
    config: Any, attention: str, boundaries: tuple[str, ...], model: Any = None
) -> Result:
    """Return the verdict on a tiny copy. `model` is the job's own, if it has been built."""
    if not type(config).__module__.startswith("transformers."):
        return untold("Its code is not transformers' own.")
    tried = FLASH if "flash" in attention else _ON_CPU.get(attention)
    if tried is None:
        return untold(f"{attention} attention cannot run here.")
    probe = probe_of(json.dumps(config.to_dict(), default=str), tried, boundaries)
    if isinstance(probe, Crash):
        return untold(probe.message, NEEDS_KERNELS if probe.refusal else "")
    (result,) = results_of([Step(attention=probe)], [documents_isolated], BLANK)
    if not result.is_finding:
        return result
    # Those kernels take cu_seqlens and seq_idx. None of them is given positions.
    if probe.has_gpu_kernels and boundaries != ("position_ids",) and not _runs_on_cpu(model):
        why = "It leaks on the CPU, but its GPU kernels may read the boundaries that it is given."
        return untold(why, NEEDS_KERNELS)
    if model is not None and (owner := _patched_by(model)):
        return untold(f"It leaks as transformers has it, but {owner} has replaced some layers.")
    remedy = "Train on padded batches"
    if len(boundaries) < len(_KEYS):
        remedy += ", or see whether other boundaries help"
    command = f"seqcheck check transformers.models --set model_type={probe.model_type}"
    return replace(result, message=f"{result.message}\n{remedy}: {command}")


def untold(why: str, cause: str = "") -> Result:
    """Return the inconclusive result, with the reason why."""
    message = f"A tiny copy cannot tell whether the architecture isolates packed documents. {why}"
    return replace(BLANK, rule=RULE, status="inconclusive", message=message, cause=cause)


def _runs_on_cpu(model: Any) -> bool:
    """True if the job has no GPU. CPU weights are no proof: ZeRO-3 and FSDP may offload them."""
    if model is None or torch.cuda.is_available():
        return False
    return all(weight.device.type == "cpu" for weight in model.parameters())


def _patched_by(model: Any) -> str | None:
    """Return the package that has replaced a layer of the transformers model, if any has."""
    trunks = (module for module in model.modules() if hasattr(module, "_init_weights"))
    for layer in next(trunks, model).modules():
        package = (getattr(layer.forward, "__module__", None) or "torch").partition(".")[0]
        if package not in _STOCK:
            return package
    return None
