"""One training step of a real Megatron-Core model, against each document run alone on one rank."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import ONE_MICRO_BATCH, like, option
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.core.step import FULL_PRECISION, HALF_PRECISION
from seqcheck.exact.megatron_steps import step_of
from seqcheck.stand_ins import device
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.megatron.jobs import (
    PLURAL_CUT,
    PRETRAINING,
    SAMPLER,
    SFT_TOKENIZER,
    JobOptions,
    MegatronDriver,
    messages_of,
    stream_of,
    uses_transformer_engine,
)
from seqcheck.targets.megatron.megatron_releases import HYBRID_MODEL, has_trait
from seqcheck.targets.recipe import Record
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source

_SPLIT_FREELY = {
    "micro_batches": (2, 3, 4, 8),
    "virtual_stages": (1,),
    # Under the other values of these two, the loss is documented to divide in each micro-batch.
    "calculate_per_token_loss": (True,),
    "mtp": (None,),
}


@dataclass(frozen=True, kw_only=True)
class StepOptions(JobOptions):
    micro_batches: int = option(1, 2, 3, size=True)
    """The number on each DP rank. Virtual stages round it up to a multiple of the PP size."""
    calculate_per_token_loss: bool = option(True, False)
    """Megatron's own default is false. Here it is true, so a finding that needs false says so."""
    eod_mask_loss: bool = option(False, True, needs=PRETRAINING)
    one_micro_batch: bool = like(ONE_MICRO_BATCH, needs=_SPLIT_FREELY)
    forward_step: str | None = option(None, open=True, at_load=True)
    get_batch: str | None = option(None, open=True, at_load=True)
    bridge: bool | None = option(None, open=True, at_load=True)
    loads_on_every_rank: bool | None = option(None, open=True)
    """Give every TP rank a loader, for a user's code that broadcasts nothing over TP."""


class TrainDriver(MegatronDriver):
    def __init__(self, job: Job) -> None:
        layout = job.layout
        super().__init__(job, for_models=True)
        from seqcheck.targets.megatron import forward_steps

        self.source = forward_steps.source_of(job)
        self.uses_engine = uses_transformer_engine()
        step = 2 * layout.cp * layout.tp
        options = StepOptions.offered(
            **StepOptions.on(layout, is_glue=not self.source.given)
            | {"seq_length": tuple(step * (-(-length // step)) for length in (16, 8, 24))}
            | {"model": has_trait(HYBRID_MODEL) and bool(find_spec("einops"))}
            | self.source.changes
        )
        self.spec = TargetSpec(
            options=options,
            observes=Observes.MODEL | Observes.COLLECTIVES,
            max_examples=40,
            slow=True,
            inputs=Inputs(longest_row=0, many_rows=False, empty_rows=False),
            process=RunsIn.RANKS,
            versions=self.versions
            | (versions("megatron-bridge") if job.settings.get("bridge") else {}),
            stand_ins=(*self.stand_ins, *self.source.stand_ins, SFT_TOKENIZER, SAMPLER),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.megatron import train_recipe

        layout = case.layout
        options = StepOptions.of(self.spec.values(case))
        count = options.micro_batches
        count += -count % layout.pp if options.virtual_stages > 1 else 0
        samples = layout.dp * count * options.micro_batch_size
        if options.one_micro_batch:
            options = replace(options, micro_batch_size=samples // layout.dp)
            count = 1
        loss = "token_mean" if options.calculate_per_token_loss else "batch_mean"
        source = options.source(case, dp_tail="repeat", loss=loss)
        rows = token_rows(source)
        padding = options.padding(layout, layout.cp)
        stream = {
            "documents": stream_of(rows),
            "count": samples,
            "eod_mask_loss": options.eod_mask_loss,
        }
        vocabulary = 1 << max(int(source.tokens.max()), 255).bit_length()
        arguments = options.arguments(layout) | {
            "data_parallel_size": layout.dp,
            "micro_batches": count,
            "calculate_per_token_loss": options.calculate_per_token_loss,
            "variable_seq_lengths": options.cp_cut == PLURAL_CUT,
            "padded_vocab_size": vocabulary + -vocabulary % layout.tp,
            "transformer_impl": "transformer_engine" if self.uses_engine else "local",
            # TransformerEngine's attention takes packed rows only in half precision.
            "bf16": self.uses_engine,
            "device": device.for_tensors(),
        }
        return Observation(policy=source.policy, encoding=source.encoding), Recipe.of(
            train_recipe.train_step,
            data={"packs": _packs(rows, samples), **padding} if options.is_sft else stream,
            arguments=arguments,
            **{"loads_on_every_rank": bool(options.loads_on_every_rank)} | self.source.given,
        )

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        seen.on_gpu = device.has_gpu_tensor(record.weights)
        tolerance = HALF_PRECISION if self.uses_engine else FULL_PRECISION
        source = Source(case, seen.encoding, seen.policy)
        seen.steps = [step_of(compared, source, tolerance) for compared in record.steps]


def _packs(rows: list[Row], samples: int) -> list[Any]:
    """Deal the rows into so many packs. Rows are repeated so that each pack has two or more."""
    each = max(-(-len(rows) // samples), min(len(rows), 2))
    dealt = cycle(rows)
    return [messages_of(list(islice(dealt, each))) for _ in range(samples)]


TARGET = BuiltIn(
    name="megatron.train",
    summary="A real model, schedule and gradient reduction: isolation, loss and gradient",
    load=TrainDriver,
    libraries=("megatron-core",),
    needs_gpus=True,
    optional=("einops",),
    extra="megatron",
    layouts=(Layout(tp=2), Layout(pp=3), Layout(cp=2), Layout(dp=2)),
    axes=("dp", "tp", "pp", "cp"),
    code_settings=("checkout", "script", "forward_step", "get_batch"),
)
