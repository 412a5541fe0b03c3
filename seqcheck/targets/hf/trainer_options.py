"""What every trainer's search varies, and what this release, layout and device allow."""

import os
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import fields, replace
from importlib import import_module
from typing import Any

import datasets
import torch
import transformers

from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.options import PAD_TOKEN_ID, Option, flag
from seqcheck.core.spec import Observes, Process, TargetSpec
from seqcheck.targets import device, stand_ins
from seqcheck.targets.driver import Job, at_least, versions
from seqcheck.targets.hf import tiny
from seqcheck.targets.hf.architectures import tiny_architecture
from seqcheck.targets.hf.engines import Engine, require
from seqcheck.targets.hf.tensor_parallel import reloaded
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

FLASH = "flash_attention_2"
PRECISION = "ACCELERATE_MIXED_PRECISION"


def trainer_spec(
    job: Job,
    *own: Option | None,
    streams: bool = True,
    max_examples: int = 60,
    described: tuple[str, ...] = (),
    **details: Any,
) -> TargetSpec:
    """The options of the training loop, after the target's own."""
    import_module("seqcheck.targets.hf.training")  # now, and not again in each forked rank
    _prove_set_up()
    engine = Engine.of(job)
    # Built now: once ZeRO-3 is configured, transformers would shard every new model.
    for attention in ("sdpa", "eager"):
        model_type = str(job.settings.get("model_type", "llama"))
        heads = tiny.heads_for(job.layout)
        tiny.model(tiny.CAUSAL, attention, heads, tiny_architecture(model_type, heads))
    one_rank, on_cpu = not engine.is_distributed, device.on_cpu()
    attentions = ["sdpa", "sdpa"] + ["eager"] * (job.layout.cp * job.layout.sp == 1)
    if not on_cpu and job.layout.cp == 1 and transformers.utils.is_flash_attn_2_available():
        attentions += [FLASH, FLASH]
    loop = (
        Option("per_device_train_batch_size", (2, 1, 3, 8) if one_rank else (1, 2, 3), size=True),
        Option("gradient_accumulation_steps", (1, 2, 3), size=True),
        Option("num_train_epochs", (1, 1, 1, 2), size=True),
        Option("attn_implementation", tuple(attentions) if attentions[2:] else ("sdpa",)),
        Option("streaming", (False, False, False, True) if streams and one_rank else (False,)),
        PAD_TOKEN_ID,
        flag("with_parallelism_config") if one_rank and at_least("accelerate", "1.10.0") else None,
        Option("bf16", (False,) if on_cpu else (False, True), open=True),
        Option("model_type", ("llama",), open=True, at_load=True),
    )
    spec = TargetSpec(
        options=tuple(filter(None, (*own, *loop))),
        observes=Observes.BATCHES | Observes.MODEL,
        max_examples=max_examples,
        slow=True,
        process=Process.WORKER,
        stand_ins=(*described, *[stand_ins.NO_TRITON] * needs_triton()),
        versions=versions("trl", "transformers", "accelerate", "datasets", "torch"),
        **details,
    )
    if job.layout.sp > 1:
        require("Ulysses", "transformers", "5.0.0")
    if job.layout.cp > 1 or job.layout.tp > 1:
        require("CP or TP in a trainer", "transformers", "4.56.0")
    if job.layout.cp > 1 and job.layout.tp > 1:
        raise Unsupported("transformers gives a model that it splits over TP no CP axis.")
    if job.layout.tp > 1:
        with tempfile.TemporaryDirectory() as scratch:
            reloaded(tiny.model(), scratch)  # The first load compiles a thousand patterns.
    if not one_rank:
        spec = replace(
            spec, max_examples=30, inputs=replace(spec.inputs, longest_row=0, empty_rows=False)
        )
    if not one_rank and on_cpu and is_half(job.settings):
        spec = replace(spec, stand_ins=(*spec.stand_ins, stand_ins.BF16))
    return engine.added_to(spec)


def needs_triton() -> bool:
    in_use = "trl" in sys.modules and device.on_cpu()
    return in_use and at_least("trl", "1.15.0") and not at_least("trl", "1.16.0")


def _prove_set_up() -> None:
    """Map a dataset and run the tiny model. After this, a crash is the trainer's."""
    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    words = tiny.tokenizer()
    mapped = datasets.Dataset.from_list([{"text": f"{word(FIRST_TRACED)} {word(EOS)}"}]).map(
        lambda row: words(row["text"])
    )
    ids = torch.tensor(mapped[:]["input_ids"])
    if not tiny.model()(input_ids=ids, labels=ids).loss.isfinite():
        raise SetupFailed("The tiny model gives no finite loss with this transformers and torch.")


def field_names(config: Any) -> set[str]:
    return {field.name for field in fields(config)}


def is_half(values: Mapping[str, Any]) -> bool:
    """fp16 is run as bf16. Its loss scaler skips the first steps, and a case has no others."""
    return bool(values.get("bf16")) or os.environ.get(PRECISION, "no") != "no"
