"""Accelerate's prepared loaders and `split_between_processes`, on DP ranks."""

from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import LoaderRun, Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, Process, TargetSpec
from seqcheck.targets import device
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.hf.engines import Engine, require
from seqcheck.targets.recipe import RecipeDriver

LOADERS = ("list", "stream", "sized_stream", "datasets_stream")
SPLIT = "split_between_processes"
ANY_LOADER, LIST = {"source": LOADERS}, {"source": ("list",)}
DATASETS_STREAM, RANDOM_SAMPLER = {"source": ("datasets_stream",)}, {"sampler": ("random",)}


@dataclass(frozen=True, kw_only=True)
class LoaderOptions(Options):
    source: str = option("list", "list", "list", *LOADERS, SPLIT)
    batch_size: int = option(1, 2, 3, 4, size=True, needs=ANY_LOADER)
    sampler: str | None = option(None, "random", "set_epoch", "batch_set_epoch", needs=LIST)
    use_seedable_sampler: bool = option(False, True, needs=RANDOM_SAMPLER)
    seed_per_rank: bool = option(False, True, needs=RANDOM_SAMPLER)
    shards: int = option(1, 2, 3, 6, size=True, needs=DATASETS_STREAM)
    shuffles_stream: bool = option(False, True, needs=DATASETS_STREAM)
    dispatch_batches: bool = option(False, False, True, needs=ANY_LOADER)
    split_batches: bool = option(False, True, needs=ANY_LOADER)
    even_batches: bool = option(True, False, needs=LIST | {"dispatch_batches": (False,)})
    drop_last: bool = option(
        False, True, needs={"sampler": (None, "random", "set_epoch"), **ANY_LOADER}
    )
    calls_set_epoch: bool = option(True, False, needs=ANY_LOADER)
    skipped_batches: int = option(1, 2, 3, size=True, needs=ANY_LOADER)
    use_stateful_dataloader: bool = option(False, False, True, needs=ANY_LOADER)
    container: str = option(
        "list", "tuple", "dict", "tensor", "dataset", needs={"source": (SPLIT,)}
    )
    apply_padding: bool = option(
        False, True, needs={"source": (SPLIT,), "container": ("list", "dict", "tensor", "dataset")}
    )


class Loader(RecipeDriver):
    def __init__(self, job: Job) -> None:
        import datasets

        from seqcheck.targets.hf import loaders  # noqa: F401

        require("This target", "accelerate", "1.0.0")
        datasets.disable_progress_bars()
        self.engine = Engine("ddp", job.layout)
        self.spec = TargetSpec(
            options=LoaderOptions.offered(
                use_stateful_dataloader=True if versions("torchdata") else (False,)
            ),
            observes=Observes.FIRST_EPOCH
            | Observes.EPOCHS
            | Observes.RERUNS
            | Observes.RESUMING
            | Observes.COLLECTIVES,
            max_examples=150,
            inputs=Inputs(sampler_examples=20, longest_row=0, empty_rows=False),
            slow=True,
            process=Process.RANKS,
            versions=versions("accelerate", "datasets", "torch", "torchdata"),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.hf import loaders

        options = LoaderOptions.of(self.spec.values(case))
        size = sum(example.copies for example in case.examples)
        step_size = options.batch_size * case.layout.dp
        even = options.apply_padding if options.source == SPLIT else options.even_batches
        policy = Policy(dp_tail="drop" if options.drop_last else "repeat" if even else "exact")
        shuffles = bool(options.sampler or options.shuffles_stream)
        seen = Observation(
            policy=policy.declaring(case.declared),
            loading=LoaderRun(passes=[], step_size=step_size, shuffles=shuffles),
        )
        accelerator = {
            "launch": self.engine.launch(),
            "backend": device.backend(),
            "split_batches": options.split_batches,
            "dispatch_batches": options.dispatch_batches,
            "even_batches": options.even_batches,
            "use_seedable_sampler": options.use_seedable_sampler,
            "use_stateful_dataloader": options.use_stateful_dataloader,
        }
        if options.source == SPLIT:
            return seen, Recipe.of(
                loaders.split_indices,
                accelerator_arguments=accelerator,
                size=size,
                container=options.container,
                apply_padding=options.apply_padding,
            )
        # A plain random sampler's later orders follow from a state that only a checkpoint restores.
        resumable = 2 if options.sampler != "random" or options.use_seedable_sampler else 1
        return seen, Recipe.of(
            loaders.read_epochs,
            accelerator_arguments=accelerator,
            loader_arguments={
                "size": size,
                "source": options.source,
                # With split_batches, the loader's batch is what all the ranks take together.
                "batch_size": step_size if options.split_batches else options.batch_size,
                "drop_last": options.drop_last,
                "sampler": options.sampler,
                "seed_per_rank": options.seed_per_rank,
                "shards": options.shards,
                "shuffles_stream": options.shuffles_stream,
            },
            calls_set_epoch=options.calls_set_epoch,
            resumed_epochs=resumable if options.skipped_batches < size // step_size else 0,
            skipped=options.skipped_batches,
        )

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:
        for accelerator in others["accelerator"]:
            self.engine.confirm(accelerator)


TARGET = BuiltIn(
    name="accelerate.loader",
    summary="Prepared loaders: sharding, dispatch, streams, seeds, epochs and resuming",
    load=Loader,
    libraries=("accelerate", "datasets"),
    optional=("torchdata",),
    # On one rank a loader is not sharded, and its sampler is reached by another path.
    layouts=(Layout(), Layout(dp=2), Layout(dp=3)),
    axes=("dp",),
)
