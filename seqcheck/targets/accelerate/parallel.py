"""Accelerate's `ParallelismConfig`: which rank loads what, and how CP and Ulysses cut it."""

from dataclasses import dataclass, replace

from seqcheck.core.case import Case
from seqcheck.core.layout import Layout, width_multiple
from seqcheck.core.observation import LoaderRun, Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.accelerate.loader import AcceleratorDriver
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.trainer.engines import Engine
from seqcheck.targets.whole_batches import COLLATOR, plain_rows
from seqcheck.tiny.models import heads_for, tiny_model

SHIFTED_LABELS = "that collator also shifts the labels before the CP cut, as a user's must"


@dataclass(frozen=True, kw_only=True)
class ParallelOptions(Options):
    batch_size: int = option(1, 2, 3, size=True)
    streaming: bool = option(False, True)
    dispatch_batches: bool | None = option(False, None, needs={"streaming": (True,)})
    packed: bool = option(False, True, needs={"streaming": (False,)})
    shuffle: bool = option(False, True, needs={"streaming": (False,)})
    use_seedable_sampler: bool = option(False, True, needs={"shuffle": (True,)})
    seed_per_rank: bool = option(False, True, needs={"shuffle": (True,)})
    drop_last: bool = option(False, True)
    epochs: int = option(1, 1, 2, size=True)


class Parallel(AcceleratorDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, job: Job) -> None:
        from seqcheck.targets.accelerate import loader_recipes  # noqa: F401

        self.engine = replace(Engine.of(job), configured=True)
        if self.engine.is_deepspeed:
            # Built now: once ZeRO-3 is configured, transformers would shard every new model.
            tiny_model(heads=heads_for(job.layout))
        spec = TargetSpec(
            options=ParallelOptions.offered(streaming=job.layout.sp == 1 or (False,)),
            observes=Observes.TOKENS
            | Observes.FIRST_EPOCH
            | Observes.EPOCHS
            | Observes.COLLECTIVES,
            max_examples=30,
            inputs=Inputs(longest_row=0, empty_rows=False),
            slow=True,
            versions=versions("accelerate", "transformers", "torch"),
            stand_ins=(COLLATOR, SHIFTED_LABELS) if job.layout.cp > 1 else (COLLATOR,),
        )
        self.spec = self.engine.added_to(spec)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        from seqcheck.targets.accelerate import loader_recipes

        layout = case.layout
        options = ParallelOptions.of(self.spec.values(case))
        seen = Observation(
            policy=Policy(dp_tail="drop" if options.drop_last else "repeat").declaring(
                case.declared
            ),
            sharding=self.engine.sharding,
            loading=LoaderRun(passes=[], step_size=options.batch_size * layout.dp * layout.sp),
        )
        rows = plain_rows(case)
        multiple = width_multiple(layout)
        if options.streaming:  # Dispatching joins batches, which must then be of one width.
            multiple *= max(len(row["input_ids"]) for row in rows)
        accelerator = self.accelerator_arguments(vars(options))
        return seen, Recipe.of(
            loader_recipes.load_and_shard,
            accelerator_arguments=accelerator,
            rows=rows,
            multiple=multiple,
            **{name: value for name, value in vars(options).items() if name not in accelerator},
            cp=layout.cp,
            sp=layout.sp,
            model_heads=heads_for(layout) if self.engine.is_deepspeed else None,
        )


TARGET = BuiltIn(
    name="accelerate.parallel",
    summary="ParallelismConfig: the loader and the cut, under DP, TP, CP and SP",
    load=Parallel,
    libraries=("accelerate", "transformers"),
    needs_gpus=True,
    runs_deepspeed=True,
    trains=False,
    layouts=tuple(map(Layout.parse, ("tp=2", "cp=2", "sp=2", "dp=2,tp=2"))),
    axes=("dp", "tp", "cp", "sp"),
)
