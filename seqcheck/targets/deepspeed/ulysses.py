"""DeepSpeed's Ulysses with no trainer: its loader adapter, and its attention in a real model."""

import inspect
import tempfile
from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import LoaderRun, Observation, Recipe, Sharding
from seqcheck.core.options import Options, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Refusal, RunsIn, TargetSpec
from seqcheck.exact.gathering import RecordedForward, RecordedStep
from seqcheck.exact.gradients import LEARNING_RATE
from seqcheck.stand_ins import device
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.driver import BuiltIn, Job, Trait, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.whole_batches import COLLATOR, collate_rows, plain_rows
from seqcheck.tiny.models import VOCABULARY, heads_for, tiny_model
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE

HAS_ULYSSES = Trait("deepspeed", "0.17.4")
SAMPLER = "seqcheck deals the rows to the ranks, in equal numbers of full batches"
TRAINING_STEP = (
    "the training step is seqcheck's own: it computes the loss and sums the gradient over the "
    "ranks, so no DeepSpeed engine or loss scaling is tested"
)


@dataclass(frozen=True, kw_only=True)
class UlyssesOptions(Options):
    micro_batch_size: int = option(1, 2, 3, size=True)
    packed: bool = option(False, True)
    position_ids: bool = option(True, True, False, needs={"packed": (False,)})
    seq_length_is_variable: bool = option(True, False, needs={"packed": (False,)})
    epochs: int = option(1, 1, 2, size=True)


class Ulysses(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, job: Job) -> None:
        HAS_ULYSSES.require("Ulysses")
        if job.layout.sp == 1:
            raise Unsupported("Ulysses needs an sp of 2 or more.")
        from deepspeed.runtime.sequence_parallel import ulysses_sp  # noqa: F401

        from seqcheck.exact import trainer_steps  # noqa: F401

        for attention in ("sdpa", "eager"):  # Built once here, and not on each newly forked rank.
            tiny_model(attention=attention, heads=heads_for(job.layout))
        self.spec = TargetSpec(
            options=UlyssesOptions.offered(),
            observes=Observes.TOKENS | Observes.EPOCHS | Observes.RANKS | Observes.MODEL,
            max_examples=24,
            slow=True,
            inputs=Inputs(many_rows=False, empty_rows=False),
            process=RunsIn.RANKS,
            versions=versions("deepspeed", "transformers", "torch"),
            stand_ins=(COLLATOR, SAMPLER, TRAINING_STEP),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        layout = case.layout
        options = UlyssesOptions.of(self.spec.values(case))
        seen = Observation(
            policy=Policy(dp_tail="repeat").declaring(case.declared),
            sharding=Sharding(cut="contiguous", own_batches=True),
            loading=LoaderRun(passes=[], step_size=options.micro_batch_size * layout.world_size),
        )
        recipe = Recipe.of(
            run_ulysses,
            rows=plain_rows(case),
            **vars(options),
            sp=layout.sp,
            heads=heads_for(layout),
            trains=FIRST_TRACED + case.size < VOCABULARY,
            device=device.for_tensors(),
            backend=device.backend(),
        )
        return seen, recipe

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        from seqcheck.exact.trainer_steps import measure

        if seen.crash and not seen.collated:
            raise SetupFailed(
                f"seqcheck could not make the model or its batches. {seen.crash.message}"
            )
        if record.steps:
            seen.steps = measure(record.steps, record.reference_model, case, seen)


def run_ulysses(
    record: Record,
    rows: list[Row],
    micro_batch_size: int,
    packed: bool,
    position_ids: bool,
    seq_length_is_variable: bool,
    epochs: int,
    sp: int,
    heads: int,
    trains: bool,
    device: str,
    backend: str,
) -> None:
    """Cut this rank's batches with the adapter, and with `trains` take one step on the shards."""
    import deepspeed
    import torch
    import torch.distributed as dist
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    model = tiny_model(heads=heads).to(device)
    dealt = deal_rows(len(rows), micro_batch_size, dist.get_world_size(), dist.get_rank())
    multiple = sp if seq_length_is_variable else sp * max(len(row["input_ids"]) for row in rows)
    batches = [collate_rows([rows[i] for i in indices], multiple, packed) for indices in dealt]
    for batch in batches:
        if not position_ids:
            del batch["position_ids"]
        record.add_collated(batch)
    read: list[list[int]] = []

    def load(index: int) -> Any:
        read.append(dealt[index])
        return batches[index]

    # DeepSpeed may refuse batches that have no position_ids.
    record.is_building = not position_ids
    deepspeed.init_distributed(backend)
    register = ulysses_sp.UlyssesSPAttentionHF.register_with_transformers
    count, width = batches[0]["input_ids"].shape
    renamed = "seq_length" in inspect.signature(register).parameters
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        groups = register(
            model_name_or_path=folder,
            core_attn_implementation="sdpa",
            sequence_parallel_size=sp,
            micro_batch_size=count,
            seq_length_is_variable=seq_length_is_variable,
            **{"seq_length" if renamed else "max_length": width},
        )
    adapter = ulysses_sp.UlyssesSPDataLoaderAdapter(
        torch.utils.data.DataLoader(range(len(batches)), batch_size=None, collate_fn=load),
        sp_rank=groups.get_sequence_parallel_rank(),
        sp_group=groups.get_sequence_parallel_group(),
        sp_world_size=sp,
        device=model.device,
    )
    shards: list[Any] = []
    for epoch in range(epochs):
        read.clear()
        cut = list(adapter)
        record.add_loader_pass(read if cut else [], epoch=epoch)
        shards = cut or shards  # After an empty epoch, the earlier one's shards are checked.
    record.is_building = False
    for shard in shards:
        record.add_model_input(shard)
    if trains and shards:
        record.reference_model = tiny_model(attention="eager", heads=heads)
        record.steps = [sgd_step(model, shards)]


def deal_rows(rows: int, size: int, ranks: int, rank: int) -> list[list[int]]:
    """Return a rank's batches of row numbers. The first rows fill the last batch, as in
    `DistributedSampler`."""
    mine = [index % rows for index in range(rank, rows + -rows % (size * ranks), ranks)]
    return [mine[first : first + size] for first in range(0, len(mine), size)]


def sgd_step(model: Any, shards: list[Any]) -> RecordedStep:
    """Take one step of plain SGD on all the shards, with the gradient summed over every rank."""
    import torch
    import torch.distributed as dist

    weights = dict(model.named_parameters())
    forwards: list[RecordedForward] = []
    before = {name: weight.detach().cpu().clone() for name, weight in weights.items()}
    label_count = torch.zeros((), device=model.device)
    for shard in shards:
        inputs = {key: value.to(model.device) for key, value in shard.items()}
        labels = inputs.pop("shift_labels").flatten()
        hidden = model.base_model(**inputs, use_cache=False)[0]
        forwards.append({"inputs": shard, "hidden": hidden.detach().cpu()})
        logits = model.lm_head(hidden).flatten(0, 1)
        torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
        label_count += (labels != IGNORE).sum()
    for total in (label_count, *(weight.grad for weight in weights.values())):
        dist.all_reduce(total)
    after = {
        name: (weight - LEARNING_RATE * weight.grad / label_count.clamp(min=1)).detach().cpu()
        for name, weight in weights.items()
    }
    return {"before": before, "forwards": forwards, "after": after, "loss": None}


TARGET = BuiltIn(
    name="deepspeed.ulysses",
    summary="Ulysses alone: the loader adapter, and attention over the shards",
    load=Ulysses,
    libraries=("deepspeed", "transformers"),
    needs_gpus=True,
    extra="hf,deepspeed",
    layouts=(Layout(sp=2), Layout(dp=2, sp=2)),
    axes=("dp", "sp"),
    refusals=(Refusal("position_ids", {"position_ids": (False,)}),),
)
