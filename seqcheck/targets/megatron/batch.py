"""How a batch gets from Megatron's datasets to each rank: TP broadcast, stages and the CP cut."""

from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Cut, Encoding, Observation, Recipe, Sharding
from seqcheck.core.options import EXTRA_KEY, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.targets import downstream_calls
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.megatron.jobs import (
    NOT_HYBRID,
    PLURAL_CUT,
    PRETRAINING,
    SAMPLER,
    SFT,
    SFT_TOKENIZER,
    JobOptions,
    messages_of,
    stream_of,
)
from seqcheck.targets.megatron.loading import import_megatron, megatron_setup, script_of
from seqcheck.targets.megatron.releases import BROADCAST_IN_CORE, has_trait
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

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


def mark_new_buffers() -> None:
    """Make torch fill each new buffer with a marker, so that data that was never sent shows."""
    import torch

    torch.use_deterministic_algorithms(True)


class Batches(RecipeDriver):
    def __init__(self, job: Job) -> None:
        versions, described = import_megatron(job, "0.17.0")
        from seqcheck.targets.megatron import checkout

        mark_new_buffers()
        self.from_checkout: dict[str, Any] = {}
        if script := script_of(job):
            self.from_checkout["get_batch"] = checkout.get_batch_of(script)
        else:
            described += (GET_BATCH,)
        layout = job.layout
        peers = layout.dp * layout.cp
        self.hybrid = has_trait(BROADCAST_IN_CORE) and layout.pp == 1 and peers % 2 == 0
        step = 2 * (peers if self.hybrid else layout.cp) * layout.tp
        group_sizes = {1 << n for n in range(peers.bit_length()) if peers % (1 << n) == 0}
        self.spec = TargetSpec(
            options=BatchOptions.offered(
                **BatchOptions.on(layout, is_glue=not self.from_checkout),
                model=checkout.models_of(script) if script else True,
                mode=not self.hybrid or (*NOT_HYBRID["mode"], "hybrid"),
                seq_length=(2 * step, step, 3 * step, 5 * step),
                local_cp_size=tuple(sorted({peers, *group_sizes}, reverse=True)),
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
            versions=versions,
            stand_ins=(*described, SFT_TOKENIZER, SAMPLER, *([SCHEDULER] if self.hybrid else [])),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.megatron import batch_recipe

        layout = case.layout
        options = BatchOptions.of(self.spec.values(case))
        pretraining = options.mode == "pretraining"
        hybrid = options.mode == "hybrid"
        ranks_per_sample = options.local_cp_size if hybrid else layout.cp
        padding = options.padding(layout, ranks_per_sample)
        policy = Policy(cross_documents=pretraining, drops_unsupervised=True)
        encoding = Encoding(eos_token_id=EOS, supervise="all" if pretraining else "completions")
        rows = token_rows(Source(case, encoding, policy))
        samples = options.micro_batch_size * (layout.dp * layout.cp // ranks_per_sample)
        data = {"documents": stream_of(rows), "count": samples, "blended": options.extra_key}
        if not pretraining:
            packs = [rows[index % len(rows) :: samples] for index in range(samples)]
            data = {
                # Hybrid CP's scheduler gives each sample of one document a group of its own.
                "packs": [messages_of(pack[:1] if hybrid else pack) for pack in packs],
                "both": options.loader_gives_both_boundaries,
                **(padding if options.loader_pads_documents else {"pad_for_cp": 1}),
            }
        mask = {"create_attention_mask_in_dataloader": options.create_attention_mask}
        recipe = Recipe.of(
            batch_recipe.distribute_batch,
            data=data,
            arguments=options.arguments(layout) | mask,
            hybrid_groups=self.hybrid,
            ranks_per_sample=ranks_per_sample,
            mtp_before_last_stage=options.mtp == "middle",
            as_int32=options.loader_gives_int32,
            omit_mask=options.loader_omits_mask,
            **self.from_checkout,
        )
        setup = (Recipe.of(mark_new_buffers), *megatron_setup(self.spec.stand_ins))
        return Observation(policy=policy, encoding=encoding), recipe.after(*setup)

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        options = BatchOptions.of(self.spec.values(case))
        cut: Cut = "per_document" if options.mode == "sft" else "zigzag"
        if record.place:
            replica, roles = record.place
            seen.sharding = Sharding(
                cut=cut,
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
    extra="megatron",
    layouts=(Layout(tp=2, cp=2), Layout(tp=2, pp=3), Layout(pp=2, cp=2)),
    axes=("dp", "tp", "pp", "cp"),
    code_settings=("checkout", "script"),
)
