"""How a batch gets from Megatron's datasets to each rank: TP broadcast, stages and the CP cut."""

from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Observation, Recipe, Sharding
from seqcheck.core.options import EXTRA_KEY, like, option, unique
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.targets import downstream_calls
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.megatron.jobs import (
    NO_PADDING,
    NOT_HYBRID,
    PLURAL_CUT,
    PRETRAINING,
    SAMPLER,
    SFT,
    SFT_TOKENIZER,
    JobOptions,
    MegatronDriver,
    messages_of,
    script_of,
    stream_of,
)
from seqcheck.targets.megatron.megatron_releases import BROADCAST_IN_CORE, has_trait
from seqcheck.targets.recipe import Record
from seqcheck.trace.rows import token_rows

GET_BATCH = "the entry script's get_batch is seqcheck's own glue around Megatron-Core's functions"
SCHEDULER = "under hybrid CP, seqcheck gives each document its ranks; the scheduler is not run"


@dataclass(frozen=True, kw_only=True)
class BatchOptions(JobOptions):
    create_attention_mask: bool = option(False, True, needs=PRETRAINING)
    local_cp_size: int = option(1, needs={"mode": ("hybrid",)})
    extra_key: bool = like(EXTRA_KEY, needs=PRETRAINING)
    loader_pads_documents: bool = option(True, False, needs=SFT, unusual=True)
    loader_gives_both_boundaries: bool = option(False, True, needs=SFT, unusual=True)
    loader_gives_int32: str | None = option(None, "loss_mask", "tokens", unusual=True)
    loader_omits_mask: bool = option(
        False, True, needs={"create_attention_mask": (True,)}, unusual=True
    )
    downstream: str | None = option(None, open=True)


class Batches(MegatronDriver):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        from seqcheck.targets.megatron import checkout

        self.from_checkout: dict[str, Any] = {}
        if script := script_of(job):
            self.from_checkout["get_batch"] = checkout.get_batch_of(script)
        else:
            self.stand_ins += (GET_BATCH,)
        layout = job.layout
        peers = layout.dp * layout.cp
        self.hybrid = has_trait(BROADCAST_IN_CORE) and layout.pp == 1 and peers % 2 == 0
        step = 2 * (peers if self.hybrid else layout.cp) * layout.tp
        powers_of_two = (1 << n for n in reversed(range(peers.bit_length())))
        self.spec = TargetSpec(
            options=BatchOptions.offered(
                **BatchOptions.on(layout, is_glue=not self.from_checkout),
                model=checkout.models_of(script) if script else True,
                mode=not self.hybrid or (*NOT_HYBRID["mode"], "hybrid"),
                seq_length=(2 * step, step, 3 * step, 5 * step),
                local_cp_size=unique(peers, *(n for n in powers_of_two if peers % n == 0)),
            ),
            observes=Observes.BOUNDARIES | Observes.RANKS,
            max_examples=60,
            slow=True,
            inputs=Inputs(
                longest_row=0,
                min_tokens_options=("seq_length", "micro_batch_size"),
                empty_rows=False,
            ),
            process=RunsIn.RANKS,
            calls=downstream_calls.bound(downstream_calls.INTO_MEGATRON),
            versions=self.versions,
            stand_ins=(
                *self.stand_ins,
                SFT_TOKENIZER,
                SAMPLER,
                *([SCHEDULER] if self.hybrid else []),
            ),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.megatron import entry

        layout = case.layout
        options = BatchOptions.of(self.spec.values(case))
        hybrid = options.mode == "hybrid"
        ranks_per_sample = options.local_cp_size if hybrid else layout.cp
        padding = options.padding(layout, ranks_per_sample)
        source = options.source(case, drops_unsupervised=True)
        rows = token_rows(source)
        samples = options.micro_batch_size * (layout.dp * layout.cp // ranks_per_sample)
        if not options.is_sft:
            data = {"documents": stream_of(rows), "count": samples, "blended": options.extra_key}
        else:
            packs = [rows[index % len(rows) :: samples] for index in range(samples)]
            data = {
                # Hybrid CP's scheduler gives each sample of one document a group of its own.
                "packs": [messages_of(pack[:1] if hybrid else pack) for pack in packs],
                "both": options.loader_gives_both_boundaries,
                **(padding if options.loader_pads_documents else NO_PADDING),
            }
        mask = {"create_attention_mask_in_dataloader": options.create_attention_mask}
        return Observation(policy=source.policy, encoding=source.encoding), Recipe.of(
            entry.distribute_batch,
            data=data,
            arguments=options.arguments(layout) | mask,
            hybrid_groups=self.hybrid,
            ranks_per_sample=ranks_per_sample,
            as_int32=options.loader_gives_int32,
            omit_mask=options.loader_omits_mask,
            **self.from_checkout,
        )

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        options = BatchOptions.of(self.spec.values(case))
        if record.place:
            replica, roles = record.place
            seen.sharding = Sharding(
                cut="per_document" if options.mode == "sft" else "zigzag",
                group=replica,
                roles=roles,
                pads=options.cp_cut == PLURAL_CUT,
                state_space=options.model == "mamba",
            )


TARGET = BuiltIn(
    name="megatron.batch",
    summary="get_batch: the TP broadcast, the stages' fields and the CP cut",
    load=Batches,
    libraries=("megatron-core",),
    needs_gpus=True,
    extra="megatron",
    layouts=(Layout(tp=2, cp=2), Layout(tp=2, pp=3), Layout(pp=2, cp=2)),
    axes=("dp", "tp", "pp", "cp"),
    code_settings=("checkout", "script"),
)
