"""Accelerate's prepared loaders and `split_between_processes`, on DP ranks."""

import inspect
from dataclasses import dataclass, fields
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout
from seqcheck.core.observation import LoaderRun, Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import device
from seqcheck.stand_ins.reuse import stopping_workers
from seqcheck.targets.config_fields import unknown_settings, with_fields
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import releases
from seqcheck.targets.trainer.engines import Engine

LOADERS = ("list", "stream", "sized_stream", "datasets_stream")
SPLIT = "split_between_processes"
ANY_LOADER = {"source": LOADERS}
LIST = {"source": ("list",)}
DATASETS_STREAM = {"source": ("datasets_stream",)}
RANDOM_SAMPLER = {"sampler": ("random",)}
WORKERS = {"num_workers": tuple(range(1, 65))}
EXCLUDED = {
    "it is about copies to a GPU": "non_blocking pin_memory pin_memory_device",
    "the options source and sampler give it": "dataset shuffle batch_sampler generator",
    "it is the user's own code": "collate_fn worker_init_fn",
    "it only bounds how long a worker is waited for": "timeout",
    "it is documented to give up the order that the rules require": "in_order",
    "each case would take seconds, to start processes that import torch": "multiprocessing_context",
}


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
    data_seed: int | None = option(None, 7, size=True, needs={"use_seedable_sampler": (True,)})
    num_workers: int = option(0, 2, size=True, slow=True, needs=ANY_LOADER)
    prefetch_factor: int | None = option(None, 1, size=True, needs=WORKERS)
    persistent_workers: bool = option(False, True, needs=WORKERS)
    container: str = option(
        "list", "tuple", "dict", "tensor", "dataset", needs={"source": (SPLIT,)}
    )
    apply_padding: bool = option(
        False, True, needs={"source": (SPLIT,), "container": ("list", "dict", "tensor", "dataset")}
    )


def _config_fields() -> dict[str, object]:
    import accelerate

    return {field.name: field for field in fields(accelerate.DataLoaderConfiguration)}


class AcceleratorDriver(RecipeDriver):
    """A driver whose recipe builds an `Accelerator` of its own."""

    engine: Engine

    def accelerator_arguments(self, values: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of `new_accelerator`, with those of the values that configure it."""
        config = {name: values[name] for name in _config_fields() if name in values}
        return {"launch": self.engine.launch(), "backend": device.backend(), **config}

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        if record.accelerator is not None:
            self.engine.confirm(record.accelerator)


class Loader(AcceleratorDriver):
    around_each_case = staticmethod(stopping_workers)

    def __init__(self, job: Job) -> None:
        import datasets
        from torch.utils.data import DataLoader

        from seqcheck.targets.accelerate import loader_recipes  # noqa: F401

        releases.LOADERS_SUPPORTED.require("This target")
        datasets.disable_progress_bars()
        self.engine = Engine("ddp", job.layout)
        config = _config_fields()
        spec = TargetSpec(
            options=LoaderOptions.offered(
                use_stateful_dataloader=bool(versions("torchdata")) or (False,),
                data_seed="data_seed" in config,
                # Each rank forks workers for each pass, so on more ranks only --set gives them.
                num_workers=job.layout.dp <= 2 or (0,),
            ),
            observes=Observes.FIRST_EPOCH
            | Observes.EPOCHS
            | Observes.RERUNS
            | Observes.RESUMING
            | Observes.COLLECTIVES,
            max_examples=80,
            inputs=Inputs(
                sampler_examples=20, batch_options=("batch_size",), longest_row=0, empty_rows=False
            ),
            slow=True,
            process=RunsIn.RANKS,
            versions=versions("accelerate", "datasets", "torch", "torchdata"),
        )
        names = config | dict(inspect.signature(DataLoader).parameters)
        self.spec = with_fields(spec, names, LoaderOptions, EXCLUDED)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.accelerate import loader_recipes

        options = LoaderOptions.of(self.spec.values(case))
        size = case.row_count
        step_size = options.batch_size * case.layout.dp
        # Workers share out a list, and a `datasets` stream by its shards. Each worker would read
        # the whole of any other stream.
        is_shared = options.source in ("list", "datasets_stream")
        workers = {"num_workers": options.num_workers if is_shared else min(options.num_workers, 1)}
        if options.num_workers:
            workers |= {n: getattr(options, n) for n in ("prefetch_factor", "persistent_workers")}
        tails = min(options.num_workers, options.shards) or 1  # Each worker has a last batch.
        unknown = unknown_settings(self.spec, case.options)
        even = options.apply_padding if options.source == SPLIT else options.even_batches
        policy = Policy(dp_tail="drop" if options.drop_last else "repeat" if even else "exact")
        shuffles = bool(options.sampler or options.shuffles_stream)
        seen = Observation(
            policy=policy.declaring(case.declared),
            loading=LoaderRun(passes=[], step_size=step_size * tails, shuffles=shuffles),
        )
        given = {name: value for name, value in vars(options).items() if value is not None}
        accelerator = self.accelerator_arguments(given | unknown)
        if options.source == SPLIT:
            return seen, Recipe.of(
                loader_recipes.split_indices,
                accelerator_arguments=accelerator,
                size=size,
                container=options.container,
                apply_padding=options.apply_padding,
            )
        # A plain random sampler's later orders follow from a state that only a checkpoint restores.
        is_reproducible = options.sampler != "random" or options.use_seedable_sampler
        resumable = 2 if is_reproducible and not options.num_workers else 1
        return seen, Recipe.of(
            loader_recipes.read_epochs,
            accelerator_arguments=accelerator,
            size=size,
            source=options.source,
            # With split_batches, the loader's batch is what all the ranks take together.
            batch_size=step_size if options.split_batches else options.batch_size,
            drop_last=options.drop_last,
            sampler=options.sampler,
            seed_per_rank=options.seed_per_rank,
            shards=options.shards,
            shuffles_stream=options.shuffles_stream,
            calls_set_epoch=options.calls_set_epoch,
            resumed_epochs=resumable if options.skipped_batches < size // step_size else 0,
            skipped=options.skipped_batches,
            **workers | {n: unknown[n] for n in unknown.keys() - accelerator},
        )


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
