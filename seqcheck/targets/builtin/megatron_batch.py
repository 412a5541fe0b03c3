"""How a batch gets from Megatron's datasets to each rank: TP broadcast, stages and the CP cut."""

from dataclasses import dataclass, replace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding, Observation, Recipe, Sharding
from seqcheck.core.options import EXTRA_KEY, Option, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.targets import downstream_calls, stand_ins
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.megatron.conversations import SFT_TOKENIZER, messages_of
from seqcheck.targets.megatron.loading import (
    checkout_of,
    import_megatron,
    import_sft_dataset,
    megatron_setup,
)
from seqcheck.targets.recipe import RecipeDriver
from seqcheck.trace.rows import token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

PRETRAINING, NOT_HYBRID = {"mode": ("pretraining",)}, {"mode": ("pretraining", "sft")}
MICRO_BATCH_SIZE = Option("micro_batch_size", (1, 2, 3), size=True, needs=NOT_HYBRID)

GET_BATCH = "the entry script's get_batch is seqcheck's own glue around Megatron-Core's functions"
SAMPLER = "seqcheck packs the SFT samples and deals all samples to the DP ranks; no sampler is run"
SCHEDULER = "under hybrid CP, seqcheck gives each document its ranks; the scheduler is not run"


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    mode: str = option("pretraining", "sft", "hybrid")
    seq_length: int = option(4, size=True)
    micro_batch_size: int = like(MICRO_BATCH_SIZE)
    create_attention_mask: bool = option(False, True, needs=PRETRAINING)
    local_cp_size: int = option(1, needs={"mode": ("hybrid",)})
    virtual_stages: int = option(1, 2)
    mtp: str | None = option(None, "last", "middle", needs=NOT_HYBRID)
    extra_key: bool = like(EXTRA_KEY, needs=PRETRAINING)
    loader_pads_documents: bool = option(True, False, needs={"mode": ("sft",)}, unusual=True)
    loader_gives_int32: str | None = option(None, "loss_mask", "tokens", unusual=True)
    loader_omits_mask: bool = option(
        False, True, needs={"create_attention_mask": (True,)}, unusual=True
    )
    checkout: str | None = option(None, open=True)
    script: str | None = option(None, open=True)
    downstream: str | None = option(None, open=True)


def mark_new_buffers() -> None:
    """torch then fills each new buffer with a marker, so what was never sent always shows."""
    import torch

    torch.use_deterministic_algorithms(True)


class Batches(RecipeDriver):
    def __init__(self, job: Job) -> None:
        versions, described = import_megatron(job, "0.17.0")
        from megatron.core import utils

        from seqcheck.targets.megatron import batches, checkout, entry  # noqa: F401

        import_sft_dataset()
        mark_new_buffers()
        self.from_checkout: dict[str, Any] = {}
        if folder := checkout_of(job):
            script = folder / str(job.settings.get("script", "pretrain_gpt.py"))
            self.from_checkout["get_batch"] = checkout.get_batch_of(script)
        else:
            described += (GET_BATCH,)
        layout = job.layout
        peers = layout.dp * layout.cp
        self.hybrid = entry.broadcast_is_in_core() and layout.pp == 1 and peers % 2 == 0
        if layout.cp > 1:
            described += stand_ins.for_thd_cut()
        step = 2 * (peers if self.hybrid else layout.cp)
        group_sizes = {1 << n for n in range(peers.bit_length()) if peers % (1 << n) == 0}
        # Before 0.19.0, a packed micro-batch can hold only one sample.
        flattens = hasattr(utils, "flatten_batch_for_packed_sequences")
        self.spec = TargetSpec(
            options=BatchOptions.offered(
                mode=self.hybrid or NOT_HYBRID["mode"],
                seq_length=(2 * step, step, 3 * step, 5 * step),
                micro_batch_size=flattens or replace(MICRO_BATCH_SIZE, needs=PRETRAINING),
                local_cp_size=tuple(sorted({peers, *group_sizes}, reverse=True)),
                virtual_stages=layout.pp > 1 or (1,),
                mtp=layout.pp > 2 or (None, "last"),
            ),
            observes=Observes.BOUNDARIES | Observes.RANKS,
            max_examples=60,
            slow=True,
            inputs=Inputs(
                longest_row=0,
                min_tokens_options=("seq_length", "micro_batch_size"),
                empty_rows=False,
            ),
            process=Process.RANKS,
            calls=downstream_calls.bound(downstream_calls.INTO_MEGATRON),
            versions=versions,
            stand_ins=(*described, SFT_TOKENIZER, SAMPLER, *([SCHEDULER] if self.hybrid else [])),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.megatron import batches

        layout, options = case.layout, BatchOptions.of(self.spec.values(case))
        pretraining, hybrid = options.mode == "pretraining", options.mode == "hybrid"
        ranks_per_sample = options.local_cp_size if hybrid else layout.cp
        if ranks_per_sample > 1 and options.seq_length % (2 * ranks_per_sample):
            raise CannotCheck(
                f"Megatron needs a seq_length that {2 * ranks_per_sample} divides on {layout}."
            )
        policy = Policy(cross_documents=pretraining, drops_unsupervised=True)
        encoding = Encoding(eos_token_id=EOS, supervise="all" if pretraining else "completions")
        rows = token_rows(Source(case, encoding, policy))
        samples = options.micro_batch_size * (layout.dp * layout.cp // ranks_per_sample)
        job = self.from_checkout | {
            "arguments": _megatron_arguments(options, layout),
            "hybrid_groups": self.hybrid,
            "ranks_per_sample": ranks_per_sample,
            "mtp_before_last_stage": options.mtp == "middle",
            "as_int32": options.loader_gives_int32,
            "omit_mask": options.loader_omits_mask,
        }
        if pretraining:
            documents = [row["input_ids"] for row in rows]
            if sum(map(len, documents)) < 2:  # GPTDataset needs two tokens to make a sample.
                documents *= 2
            recipe = Recipe.of(
                batches.pretraining_batch,
                documents=documents,
                samples=samples,
                blended=options.extra_key,
                **job,
            )
        else:
            packs = [rows[index % len(rows) :: samples] for index in range(samples)]
            recipe = Recipe.of(
                batches.sft_batch,
                # Hybrid CP's scheduler gives each sample of one document a group of its own.
                samples=[messages_of(pack[:1] if hybrid else pack) for pack in packs],
                pad_for_cp=ranks_per_sample if hybrid or options.loader_pads_documents else 1,
                **job,
            )
        setup = (Recipe.of(mark_new_buffers), *megatron_setup(self.spec.stand_ins))
        return Observation(policy=policy, encoding=encoding), recipe.after(*setup)

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:
        sft = BatchOptions.of(self.spec.values(case)).mode == "sft"
        for replica, roles in others["place"]:
            seen.sharding = Sharding(
                cut="per_document" if sft else "zigzag", group=replica, roles=roles
            )


def _megatron_arguments(options: BatchOptions, layout: Layout) -> dict[str, Any]:
    virtual = options.virtual_stages
    return {
        "sft": options.mode != "pretraining",
        "hybrid_context_parallel": options.mode == "hybrid",
        "dynamic_context_parallel": options.mode == "hybrid",
        "create_attention_mask_in_dataloader": options.create_attention_mask,
        "micro_batch_size": options.micro_batch_size,
        "seq_length": options.seq_length,
        "tensor_model_parallel_size": layout.tp,
        "context_parallel_size": layout.cp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": virtual if virtual > 1 else None,
        "mtp_num_layers": 1 if options.mtp else None,
    }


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
