"""DeepSpeed's Ulysses with no trainer: its loader adapter, and its attention in a real model."""

import inspect
import tempfile
from collections.abc import Callable
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import (
    FULL_PRECISION,
    Encoding,
    LoaderPass,
    LoaderRun,
    Observation,
    Sharding,
    Snapshot,
)
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.targets import device, stand_ins
from seqcheck.targets.driver import BuiltIn, Job, catching_crash, versions
from seqcheck.targets.hf.engines import require
from seqcheck.targets.whole_batches import collate_rows
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE


class Ulysses:
    def __init__(self, job: Job) -> None:
        require("Ulysses", "deepspeed", "0.17.4")
        if job.layout.sp == 1:
            raise Unsupported("Ulysses needs an sp of 2 or more.")
        from seqcheck.targets.hf import gathering, per_document, tiny  # noqa: F401

        tiny.model(heads=tiny.heads_for(job.layout))
        self.spec = TargetSpec(
            options=(
                Option("micro_batch_size", (1, 2, 3), size=True),
                flag("packed"),
                Option("position_ids", (True, True, False), needs={"packed": (False,)}),
                Option("seq_length_is_variable", (True, False), needs={"packed": (False,)}),
                Option("epochs", (1, 1, 2), size=True),
            ),
            observes=Observes.TOKENS | Observes.EPOCHS | Observes.RANKS | Observes.MODEL,
            max_examples=24,
            slow=True,
            inputs=Inputs(empty_rows=False),
            process=Process.FRESH_RANKS,
            versions=versions("deepspeed", "transformers", "torch"),
            stand_ins=stand_ins.for_ulysses(),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from seqcheck.targets.hf import per_document, tiny
        from seqcheck.targets.hf.gathering import gather

        values: dict[str, Any] = self.spec.values(case)
        layout = case.layout
        seen = Observation(
            policy=Policy(dp_tail="repeat").declaring(case.declared),
            sharding=Sharding(cut="contiguous", own_batches=True),
        )
        source = Source(case, Encoding(), seen.policy)
        rows, size = token_rows(source), values["micro_batch_size"]
        dealt = _dealt(len(rows), size, layout.world_size, rank)
        batches = _own_batches(rows, dealt, layout, values)
        read: list[tuple[int, ...]] = []

        def load(index: int) -> Any:
            read.append(dealt[index])
            return batches[index]

        seen.loading = LoaderRun(passes=[], step_size=size * layout.world_size)
        seen.collated = [Snapshot.of(batch) for batch in batches]
        model = tiny.model(heads=tiny.heads_for(layout)).to(device.current())
        # Refusing batches that have no positions is right. Cutting them in silence is not.
        with catching_crash(seen, building=not values["position_ids"]):
            adapter = _adapter(model, batches, load, layout, values)
            shards: list[Any] = []
            for epoch in range(values["epochs"]):
                read.clear()
                cut = list(adapter)
                seen.loading.passes.append(
                    LoaderPass(batches=tuple(read) if cut else (), epoch=epoch)
                )
                # An empty epoch has no shards to judge, so those of the one before it stand.
                shards = cut or shards
            seen.model_input = [Snapshot.of(shard) for shard in shards]
        if seen.crash or not shards or FIRST_TRACED + case.size >= tiny.VOCABULARY:
            return seen
        with catching_crash(seen):
            windows = gather([_step(model, shards)], layout)
        if not seen.crash:
            pristine = tiny.model(attention="eager", heads=tiny.heads_for(layout))
            steps = per_document.measure(
                windows, source, pristine, per_document.cross_entropy, FULL_PRECISION
            )
            seen.steps = list(steps)
        return seen


def _dealt(rows: int, size: int, ranks: int, rank: int) -> list[tuple[int, ...]]:
    """As `DistributedSampler` deals: the first rows again, until all ranks have as many."""
    mine = [index % rows for index in range(rank, rows + -rows % (size * ranks), ranks)]
    return [tuple(mine[first : first + size]) for first in range(0, len(mine), size)]


def _own_batches(
    rows: list[Row], dealt: list[tuple[int, ...]], layout: Layout, values: dict[str, Any]
) -> list[Any]:
    multiple = layout.sp
    if not values["seq_length_is_variable"]:
        multiple *= max(len(row["input_ids"]) for row in rows)
    batches = []
    for indices in dealt:
        batch = collate_rows([rows[index] for index in indices], multiple, packed=values["packed"])
        if not values["position_ids"]:
            del batch["position_ids"]
        batches.append(batch)
    return batches


def _adapter(
    model: Any,
    batches: list[Any],
    load: Callable[[int], Any],
    layout: Layout,
    values: dict[str, Any],
) -> Any:
    import deepspeed
    import torch
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    deepspeed.init_distributed(device.backend())
    register = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers
    rows, width = batches[0]["input_ids"].shape
    length = (
        "seq_length" if "seq_length" in inspect.signature(register).parameters else "max_length"
    )
    with tempfile.TemporaryDirectory() as scratch:
        model.config.save_pretrained(scratch)
        groups = register(
            model_name_or_path=scratch,
            core_attn_implementation="sdpa",
            sequence_parallel_size=layout.sp,
            micro_batch_size=rows,
            seq_length_is_variable=values["seq_length_is_variable"],
            **{length: width},
        )
    return ulysses_sp.UlyssesSPDataLoaderAdapter(
        torch.utils.data.DataLoader(range(len(batches)), batch_size=None, collate_fn=load),
        sp_rank=groups.get_sequence_parallel_rank(),
        sp_group=groups.get_sequence_parallel_group(),
        sp_world_size=layout.sp,
        device=model.device,
    )


def _step(model: Any, shards: list[Any]) -> Any:
    """One step of plain SGD on all the shards, with the gradient summed over every rank."""
    import torch
    import torch.distributed as dist

    from seqcheck.targets.hf.per_document import LEARNING_RATE
    from seqcheck.targets.hf.recording import Forward, Window

    weights = dict(model.named_parameters())
    window = Window({name: weight.detach().cpu().clone() for name, weight in weights.items()})
    targets = torch.zeros((), device=model.device)
    for shard in shards:
        window.forwards.append(Forward.of(shard))
        inputs = {key: value.to(model.device) for key, value in shard.items()}
        labels = inputs.pop("shift_labels").flatten()
        hidden = model.base_model(**inputs, use_cache=False)[0]
        window.forwards[-1].hidden = hidden.detach().cpu().numpy()
        logits = model.lm_head(hidden).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        targets += (labels != IGNORE).sum()
    for total in (targets, *(weight.grad for weight in weights.values())):
        dist.all_reduce(total)
    window.after = {
        name: (weight - LEARNING_RATE * weight.grad / targets.clamp(min=1)).detach().cpu()
        for name, weight in weights.items()
    }
    return window


TARGET = BuiltIn(
    name="deepspeed.ulysses",
    summary="Ulysses alone: the loader adapter, and attention over the shards",
    load=Ulysses,
    libraries=("deepspeed", "transformers"),
    extra="hf,deepspeed",
    layouts=(Layout(sp=2), Layout(dp=2, sp=2)),
    axes=("dp", "sp"),
)
