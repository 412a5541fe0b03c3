"""Accelerate's `ParallelismConfig`: which rank loads what, and how CP and Ulysses cut it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Encoding, LoaderPass, LoaderRun, Observation, Snapshot
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.reference.arguments import returned
from seqcheck.targets.driver import BuiltIn, Job, catching_crash, versions
from seqcheck.targets.hf.engines import Engine, cut_multiple
from seqcheck.targets.whole_batches import model_inputs
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source


class Parallel:
    def __init__(self, job: Job) -> None:
        from seqcheck.targets.hf import loaders, tiny  # noqa: F401

        self.engine = replace(Engine.of(job), configured=True)
        if self.engine.is_deepspeed:
            tiny.model(heads=tiny.heads_for(job.layout))
        spec = TargetSpec(
            options=(
                Option("batch_size", (1, 2, 3), size=True),
                flag("streaming") if job.layout.sp == 1 else Option("streaming", (False,)),
                Option("dispatch_batches", (False, None), needs={"streaming": (True,)}),
                flag("packed", streaming=(False,)),
                flag("shuffle", streaming=(False,)),
                flag("use_seedable_sampler", shuffle=(True,)),
                flag("seed_per_rank", shuffle=(True,)),
                flag("drop_last"),
                Option("epochs", (1, 1, 2), size=True),
            ),
            observes=Observes.TOKENS
            | Observes.FIRST_EPOCH
            | Observes.EPOCHS
            | Observes.COLLECTIVES,
            max_examples=30,
            inputs=Inputs(longest_row=0, empty_rows=False),
            slow=True,
            versions=versions("accelerate", "transformers", "torch"),
        )
        self.spec = self.engine.added_to(spec)

    def observe(self, case: Case, rank: int = 0) -> Observation:
        from seqcheck.targets.hf import loaders

        values: dict[str, Any] = self.spec.values(case)
        layout, source = case.layout, Source(case, Encoding(), Policy())
        policy = Policy(dp_tail="drop" if values["drop_last"] else "repeat")
        seen = Observation(policy=policy.declaring(case.declared), sharding=self.engine.sharding)
        passes: list[LoaderPass] = []
        seen.loading = LoaderRun(
            passes=passes, step_size=values["batch_size"] * layout.dp * layout.sp
        )
        self.engine.prepare()
        with catching_crash(seen, building=True):
            accelerator = loaders.accelerator(values)
            loaders.seed_ranks(0, values)
            loader = self._prepared(accelerator, token_rows(source), values, seen)
        if seen.crash:
            return seen
        self.engine.confirm(accelerator)
        with catching_crash(seen):
            for _ in range(values["epochs"]):
                seen.collated.clear()
                seen.model_input = list(_shards(accelerator, loader, layout, seen))
            promised = loaders.length_of(loader)
            batches = tuple(_examples(batch, source) for batch in seen.collated)
            passes.append(LoaderPass(batches=batches, promised=promised and promised // layout.sp))
        return seen

    def _prepared(
        self, accelerator: Any, rows: list[Row], values: dict[str, Any], seen: Observation
    ) -> Any:
        import torch

        from seqcheck.targets.hf import loaders, tiny

        layout = self.engine.layout
        multiple = cut_multiple(layout)
        if values["streaming"]:  # Dispatching joins batches, which must then be of one width.
            multiple *= max(len(row["input_ids"]) for row in rows)

        def collate(rows: list[Row]) -> Any:
            # The Ulysses adapter shifts the labels itself, and under CP that is the user's to do.
            batch = model_inputs(rows, multiple, packed=values["packed"], shifted=layout.cp > 1)
            if layout.sp > 1:
                seen.collated.append(Snapshot.of(batch))
            return returned(batch, "pt")

        loader = torch.utils.data.DataLoader(
            loaders.Stream(rows) if values["streaming"] else rows,
            collate_fn=collate,
            **{name: values[name] for name in ("batch_size", "shuffle", "drop_last")},
        )
        if not self.engine.is_deepspeed:
            return accelerator.prepare(loader)
        model = tiny.model(heads=tiny.heads_for(layout))
        return accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)[-1]


def _shards(accelerator: Any, loader: Any, layout: Layout, seen: Observation) -> Iterator[Snapshot]:
    for batch in loader:
        if layout.sp == 1:
            seen.collated.append(Snapshot.of(batch))
        if layout.cp == 1:
            yield Snapshot.of(batch)
            continue
        buffers = [batch[key].clone() for key in batch]
        with accelerator.maybe_context_parallel(
            buffers=buffers, buffer_seq_dims=[1] * len(buffers)
        ):
            yield Snapshot.of(dict(zip(batch, buffers, strict=True)))


def _examples(batch: Snapshot, source: Source) -> tuple[int, ...]:
    origins = source.origin(batch.arrays["input_ids"].ravel())
    origins = origins[origins >= 0]
    return tuple(source.sequence_of[origins[source.opens[origins]]].tolist())


TARGET = BuiltIn(
    name="accelerate.parallel",
    summary="ParallelismConfig: the loader and the cut, under DP, TP, CP and SP",
    load=Parallel,
    libraries=("accelerate", "transformers"),
    runs_deepspeed=True,
    layouts=tuple(map(Layout.parse, ("tp=2", "cp=2", "sp=2", "dp=2,tp=2"))),
    axes=("dp", "tp", "cp", "sp"),
)
