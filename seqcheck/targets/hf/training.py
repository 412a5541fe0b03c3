"""Runs one case through a real trainer, for an epoch or two, and records all three stages."""

import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import datasets
import torch
import transformers

from seqcheck.case import Case, Layout
from seqcheck.errors import SetupFailed
from seqcheck.observation import Observation, Sharding, Snapshot
from seqcheck.options import PAD_TOKEN_ID, Option, Spec
from seqcheck.targets import stand_ins
from seqcheck.targets.calls import pad_id
from seqcheck.targets.driver import at_least, versions, watching
from seqcheck.targets.hf import alone, distributed, tiny
from seqcheck.targets.hf.watch import Watcher
from seqcheck.trace.rows import Row
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED, word

Values = dict[str, Any]


@dataclass(frozen=True)
class Parts:
    """What every trainer is built from. `arguments` are for its `TrainingArguments`."""

    model: Any
    tokenizer: Any
    dataset: Any
    arguments: dict[str, Any]


def trainer_spec(
    layout: Layout,
    *own: Option | None,
    streams: bool = True,
    max_examples: int = 60,
    described: tuple[str, ...] = (),
    **details: Any,
) -> Spec:
    """The options of the training loop, after the target's own."""
    _prove_set_up()
    one_rank = layout.world_size == 1
    loop = (
        Option(
            "per_device_train_batch_size",
            (2, 1, 3, 8) if one_rank else (1, 2, 3),
            size=True,
        ),
        Option("gradient_accumulation_steps", (1, 2, 3), size=True),
        Option("num_train_epochs", (1, 1, 1, 2), size=True),
        Option("attn_implementation", ("sdpa", "sdpa", "eager") if layout.sp == 1 else ("sdpa",)),
        Option("streaming", (False, False, False, True) if streams and one_rank else (False,)),
        PAD_TOKEN_ID,
    )
    spec = Spec(
        options=(*filter(None, own), *loop),
        groups=("batch", "tokens", "model", "contract"),
        max_examples=max_examples,
        slow=True,
        stand_ins=(*described, *[stand_ins.NO_TRITON] * _needs_triton()),
        versions=versions("trl", "transformers", "accelerate", "datasets", "torch"),
        **details,
    )
    return spec if one_rank else distributed.spec_for(spec, layout)


def _needs_triton() -> bool:
    return "trl" in sys.modules and at_least("trl", "1.15.0") and not at_least("trl", "1.16.0")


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


def configured(config: Any, parts: Parts, **own: Any) -> Any:
    """The config, with those of the arguments that this release of it has."""
    names = field_names(config)
    return config(**{k: v for k, v in (parts.arguments | own).items() if k in names})


def train(
    seen: Observation,
    case: Case,
    values: Values,
    rows: Callable[[Source], list[Row]],
    build: Callable[[Parts], Any],
    *,
    objective: alone.Objective | None = None,
    head: str = "LlamaForCausalLM",
    collate_only: bool = False,
    snapshot: Callable[[Any], Snapshot] = Snapshot.of,
) -> Observation:
    layout, pad = case.layout, pad_id(values, EOS)
    seen.encoding = replace(seen.encoding, pad_ids=(pad,))
    if layout.world_size > 1:
        seen.policy = replace(seen.policy, dp_tail="repeat")
        distributed.prepare(layout)
    source = Source(case, seen.encoding, seen.policy)
    size = FIRST_TRACED + case.size + 1
    dataset = datasets.Dataset.from_list(rows(source))
    heads = 4 if 4 % layout.sp == 0 else layout.sp
    with tempfile.TemporaryDirectory() as scratch:
        parts = Parts(
            tiny.model(head, values["attn_implementation"], heads),
            tiny.tokenizer(pad_token_id=pad, bos=seen.encoding.bos, size=size),
            dataset.to_iterable_dataset() if values["streaming"] else dataset,
            _arguments(values, scratch, layout),
        )
        with watching(seen, building=True):
            trainer = build(parts)
        if seen.crash or _is_empty(trainer.train_dataset):
            return seen
        for printer in (transformers.PrinterCallback, transformers.ProgressCallback):
            trainer.remove_callback(printer)
        distributed.confirm(trainer, layout)
        watcher = Watcher(trainer, parts.model, values["num_train_epochs"], snapshot)
        with watching(seen):
            if collate_only or _needs_triton() or max(size, pad) >= tiny.VOCABULARY:
                for _ in trainer.get_train_dataloader():
                    pass
            else:
                watcher.hook()
                trainer.train()
    seen.collated = watcher.collated
    seen.model_input = [forward.arguments for forward in watcher.forwards]
    if layout.sp > 1 and watcher.windows:
        seen.sharding = Sharding(cut="contiguous", own_batches=True)
    if not seen.crash and watcher.windows:
        windows = distributed.gather(watcher.windows, layout)
        seen.steps = list(
            alone.measure(windows, source, tiny.model(head, "eager", heads), objective)
        )
    return seen


def _is_empty(dataset: Any) -> bool:
    """A trainer that has filtered out every row has nothing to train on, and is right to stop."""
    try:
        return next(iter(dataset), None) is None
    except Exception:
        # A stream is prepared lazily. Training will meet the same fault, and report it.
        return False


def _arguments(values: Mapping[str, Any], scratch: str, layout: Layout) -> dict[str, Any]:
    loop = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs")
    return {
        **{name: values[name] for name in loop},
        # A stream has no length. The watcher ends the training when the last epoch does.
        "max_steps": 1000 if values["streaming"] else -1,
        "output_dir": scratch,
        "optim": "sgd",
        "learning_rate": alone.LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
        "gradient_checkpointing": False,
        "dataloader_pin_memory": False,
        "bf16": False,
        # With use_cpu, each of several ranks would silently train alone.
        **({"use_cpu": True} if layout.world_size == 1 else distributed.ARGUMENTS),
    }
