"""How a batch gets from Megatron's datasets to each rank: TP broadcast, stages and the CP cut."""

import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.downstream import SETTING
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Cut, Encoding, Observation, Sharding, Snapshot
from seqcheck.core.options import EXTRA_KEY, Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.targets import downstream_calls, stand_ins
from seqcheck.targets.driver import BuiltIn, Job, catching_crash
from seqcheck.targets.megatron.loading import checkout_of, import_megatron
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

PRETRAINING, SFT, HYBRID = ("pretraining",), ("sft",), ("hybrid",)
LOADING_ONLY = "loading only"
"""No option of the search. A case with it records what each loader gives, and goes no further."""


class Batches:
    def __init__(self, job: Job) -> None:
        versions, described = import_megatron(job, "0.17.0")
        import torch
        from megatron.core import utils

        from seqcheck.targets.megatron import data, entry

        data.sft_module()
        # torch then fills each new buffer with a marker, so what was never sent always shows.
        torch.use_deterministic_algorithms(True)
        self.get_batch: entry.GetBatch = entry.glue
        if checkout := checkout_of(job):
            script = checkout / str(job.settings.get("script", "pretrain_gpt.py"))
            if not script.is_file():
                raise CannotCheck(
                    f"There is no {script}. Name the entry script: --set script=NAME.py."
                )
            self.get_batch = entry.of_checkout(script)
        self.layout, self.ready = job.layout, False
        self.hybrid = (
            entry.UNIFIED and job.layout.pp == 1 and job.layout.dp * job.layout.cp % 2 == 0
        )
        self.spec = TargetSpec(
            options=self._options(flattens=hasattr(utils, "flatten_batch_for_packed_sequences")),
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
            stand_ins=described
            + (() if checkout else (entry.GLUE,))
            + (stand_ins.for_thd_cut() if job.layout.cp > 1 else ()),
        )

    def _options(self, *, flattens: bool) -> tuple[Option, ...]:
        layout = self.layout
        peers = layout.dp * layout.cp
        step = 2 * (peers if self.hybrid else layout.cp)
        sizes = sorted(
            {peers} | {1 << n for n in range(peers.bit_length()) if peers % (1 << n) == 0}
        )
        return (
            Option("mode", PRETRAINING + SFT + HYBRID * self.hybrid),
            Option("seq_length", (2 * step, step, 3 * step, 5 * step), size=True),
            Option(
                "micro_batch_size",
                (1, 2, 3),
                size=True,
                needs={"mode": PRETRAINING + SFT * flattens},
            ),
            flag("create_attention_mask", mode=PRETRAINING),
            Option("local_cp_size", tuple(reversed(sizes)), needs={"mode": HYBRID}),
            Option("virtual_stages", (1, 2) if layout.pp > 1 else (1,)),
            Option(
                "mtp",
                (None, "last", "middle") if layout.pp > 2 else (None, "last"),
                needs={"mode": PRETRAINING + SFT},
            ),
            replace(EXTRA_KEY, needs={"mode": PRETRAINING}),
            Option("loader_pads_documents", (True, False), needs={"mode": SFT}, unusual=True),
            Option("loader_gives_int32", (None, "loss_mask", "tokens"), unusual=True),
            Option(
                "loader_omits_mask",
                (False, True),
                needs={"create_attention_mask": (True,)},
                unusual=True,
            ),
            Option("checkout", (None,), open=True),
            Option("script", (None,), open=True),
            Option(SETTING, (None,), open=True),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from seqcheck.targets.megatron import entry

        layout, here = case.layout, case.layout.coordinates(rank)
        values: dict[str, Any] = self.spec.values(case)
        mode = values["mode"]
        sharers = values["local_cp_size"] if mode == "hybrid" else layout.cp
        if sharers > 1 and values["seq_length"] % (2 * sharers):
            raise CannotCheck(
                f"Megatron needs a seq_length that {2 * sharers} divides on {layout}."
            )
        replica, replicas = (
            (here.dp * layout.cp + here.cp) // sharers,
            layout.dp * layout.cp // sharers,
        )
        policy = Policy(cross_documents=mode == "pretraining", drops_unsupervised=True)
        seen = Observation(
            policy=policy,
            encoding=Encoding(
                eos_token_id=EOS, supervise="all" if mode == "pretraining" else "completions"
            ),
        )
        with catching_crash(seen):
            args = self._initialised(values)
            chunks = (
                list(range(values["virtual_stages"])) if values["virtual_stages"] > 1 else [None]
            )
            roles = tuple(entry.role(args, chunk) for chunk in chunks)
            cut: Cut = "per_document" if mode == "sft" else "zigzag"
            seen.sharding = Sharding(cut=cut, group=replica, roles=roles)
            batch = None
            if here.tp == 0 and (args.sft or any(roles)):
                rows = token_rows(Source(case, seen.encoding, policy))
                batch = _loaded(rows, values, sharers, replica, replicas)
                seen.collated += [Snapshot.of(batch)] * (here.pp == 0)
                batch = _customised(batch, values)
            if LOADING_ONLY in case.options:
                return Observation(collated=[Snapshot.of(batch)] if batch else [])
            for chunk in chunks:
                seen.model_input.append(
                    Snapshot.of(self.get_batch(iter([dict(batch)]) if batch else None, args, chunk))
                )
        return seen

    def _initialised(self, values: dict[str, Any]) -> Any:
        """The job's arguments, with Megatron's real process groups behind them."""
        from megatron.core import parallel_state
        from megatron.core.transformer.pipeline_parallel_layer_layout import (
            PipelineParallelLayerLayout,
        )

        from seqcheck.targets.megatron.entry import accepted

        layout, chunks, start = (
            self.layout,
            values["virtual_stages"],
            parallel_state.initialize_model_parallel,
        )
        if not self.ready:
            # Hybrid CP is called dynamic from 0.20.0.
            hybrid = accepted(start, dynamic_context_parallel=self.hybrid) or {
                "hybrid_context_parallel": self.hybrid
            }
            start(
                layout.tp,
                layout.pp,
                context_parallel_size=layout.cp,
                create_gloo_process_groups=False,
                **hybrid,
            )
            self.ready = True
        parallel_state.set_virtual_pipeline_model_parallel_world_size(
            chunks if chunks > 1 else None
        )
        layers = None
        if values["mtp"] == "middle":
            stages = [["decoder"] for _ in range(layout.pp * chunks)]
            stages[0], stages[-2:] = ["embedding", "decoder"], [["decoder", "mtp"], ["loss"]]
            layers = PipelineParallelLayerLayout(stages, layout.pp)
        return SimpleNamespace(
            sft=values["mode"] != "pretraining",
            hybrid_context_parallel=values["mode"] == "hybrid",
            dynamic_context_parallel=values["mode"] == "hybrid",
            create_attention_mask_in_dataloader=values["create_attention_mask"],
            micro_batch_size=values["micro_batch_size"],
            seq_length=values["seq_length"],
            context_parallel_size=layout.cp,
            pipeline_model_parallel_size=layout.pp,
            virtual_pipeline_model_parallel_size=chunks if chunks > 1 else None,
            pipeline_model_parallel_layout=layers,
            mtp_num_layers=1 if values["mtp"] else None,
        )


def _loaded(
    rows: list[Row], values: dict[str, Any], sharers: int, replica: int, replicas: int
) -> dict[str, Any]:
    import torch

    from seqcheck.targets.megatron import data

    size, length = values["micro_batch_size"], values["seq_length"]
    samples, mine = size * replicas, range(replica * size, (replica + 1) * size)
    if values["mode"] == "pretraining":
        # GPTDataset needs two tokens to make a sample of.
        rows = rows * (1 + (sum(len(row["input_ids"]) for row in rows) < 2))
        with tempfile.TemporaryDirectory() as folder:
            dataset = data.gpt(
                rows,
                Path(folder),
                length,
                samples,
                create_attention_mask=values["create_attention_mask"],
            )
            return data.collated(data.blended(dataset) if values["extra_key"] else dataset, mine)
    packs = [rows[index % len(rows) :: samples] for index in range(samples)]
    if values["mode"] == "hybrid":
        # The scheduler gives each sample of one document a group of its own.
        batch = data.collated(
            data.sft([pack[:1] for pack in packs], None, length, context_parallel_size=sharers),
            mine,
        )
        return batch | {"local_cp_size": torch.tensor([sharers], dtype=torch.int32)}
    return data.collated(
        data.sft(
            packs,
            None,
            length,
            context_parallel_size=sharers if values["loader_pads_documents"] else 1,
        ),
        mine,
    )


def _customised(batch: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """What a loader other than the stock ones might do."""
    if key := values["loader_gives_int32"]:
        batch[key] = batch[key].int()
    if values["loader_omits_mask"]:
        del batch["attention_mask"]
    return batch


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
