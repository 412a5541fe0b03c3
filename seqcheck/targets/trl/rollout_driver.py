"""What the drivers of GRPO, RLOO and GKD share: their options, their spec and their samples."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import SetupFailed, Unsupported
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import ONE_MICRO_BATCH, PAD_TOKEN_ID, Option, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.rollouts import Sample
from seqcheck.core.spec import Inputs, Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.config_fields import unknown_settings, with_fields
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.recipe import RecipeDriver
from seqcheck.targets.rollout_matching import completion_name
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trainer.engines import Engine
from seqcheck.targets.trainer.excluded import OF_ROLLOUTS, OF_TRAINERS
from seqcheck.targets.trainer.options import ACCUMULATED, needs_triton, prove_set_up
from seqcheck.tiny.models import VOCABULARY
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED

SCRIPTED = "generate is scripted, so that each sampled token has an id of its own"
FROZEN = "the learning rate is 0, so every importance ratio should be 1 and nothing is clipped"
LONGEST = 4
"""Words in a prompt's shortest completion. Longer ones would use up the tiny model's ids."""


@dataclass(frozen=True, kw_only=True)
class RolloutOptions(Options):
    per_device_train_batch_size: int = option(2, 1, 3, size=True)
    gradient_accumulation_steps: int = option(1, 2, 3, size=True)
    one_micro_batch: bool = like(
        ONE_MICRO_BATCH, needs={"gradient_accumulation_steps": ACCUMULATED}
    )
    pad_token_id: int | str = like(PAD_TOKEN_ID, neutral=False)
    gradient_checkpointing: bool = option(False, False, True)

    @property
    def pad_id(self) -> int:
        return self.pad_token_id if isinstance(self.pad_token_id, int) else EOS


class RolloutDriver(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(
        self,
        job: Job,
        config: Any,
        options: type[RolloutOptions],
        changes: dict[str, Option | tuple[Any, ...] | bool],
        observes: Observes,
        own_stand_ins: tuple[str, ...] = (),
    ) -> None:
        """An option that is named as a field is offered only in the releases that have it."""
        prove_set_up()
        if needs_triton():
            raise Unsupported("This release computes its losses only with Triton.")
        self.config = {field.name: field for field in fields(config)}
        self.engine = Engine("ddp", job.layout)
        spec = TargetSpec(
            options=options.offered(**changes),
            observes=observes | Observes.ROLLOUTS | Observes.GRADIENTS,
            inputs=Inputs(kinds=("rollout",), longest_row=0, many_rows=False, empty_rows=False),
            process=RunsIn.WORKER,
            max_examples=40 if job.layout.world_size == 1 else 16,
            slow=True,
            stand_ins=(SCRIPTED, FROZEN, *own_stand_ins),
            versions=versions(*TRL_LIBRARIES),
        )
        reasons = {**OF_TRAINERS, **OF_ROLLOUTS}
        # Only DDP is run, so another engine must be refused and not passed.
        spec = self.engine.added_to(spec, is_settable=False)
        self.spec = with_fields(spec, self.config, options, reasons)

    def planned(
        self,
        recipe: Callable[..., None],
        case: Case,
        options: RolloutOptions,
        source: Source,
        config: dict[str, Any],
        **own: Any,
    ) -> tuple[Observation, Recipe]:
        """`config` is for the trainer's config, beside the options of the same names."""
        if max(FIRST_TRACED + source.case.size, options.pad_id) >= VOCABULARY:
            raise SetupFailed(
                f"The tiny model has only {VOCABULARY} ids. Use smaller sizes, and a lower pad id."
            )
        given: dict[str, Any] = asdict(options) | config | unknown_settings(self.spec, case.options)
        if options.one_micro_batch:
            given["per_device_train_batch_size"] *= given.pop("gradient_accumulation_steps")
        on_ranks = self.engine.is_distributed
        given |= (
            {"ddp_backend": device.backend()} if on_ranks else {"use_cpu": not device.as_on_gpu()}
        )
        given |= {"optim": "sgd", "learning_rate": 0.0, "num_train_epochs": 1, "bf16": False}
        given |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
        given |= {"dataloader_pin_memory": False}
        call = Recipe.of(
            recipe,
            arguments={name: value for name, value in given.items() if name in self.config},
            lengths={
                int(row.messages[0].tokens[0]): min(len(row.messages[1].tokens), LONGEST)
                for row in source.rows
            },
            first_sampled=FIRST_TRACED + source.case.size,
            pad_token_id=options.pad_id,
            **({"launch": self.engine.launch()} if on_ranks else {}),
            **own,
        )
        seen = Observation(policy=source.policy, encoding=source.encoding)
        return seen, call.after(*cpu_patches.setup(self.spec.stand_ins))

    def recorded(self, seen: Observation, others: dict[str, list[Any]]) -> list[dict[str, Any]]:
        """What each rank recorded, or nothing if the trainer did not finish."""
        if others["trainer"] and (self.engine.is_distributed or not seen.crash):
            self.engine.confirm(others["trainer"][0].accelerator)
            seen.on_gpu = others["trainer"][0].model.device.type == "cuda"
        if seen.crash and seen.crash.error == "OverflowError":
            raise SetupFailed(
                "A case samples more tokens than the tiny model has. Use smaller sizes."
            )
        return others["ranks"][0] if others["ranks"] else []


def source_of(case: Case, options: RolloutOptions, *, chat: bool) -> Source:
    encoding = Encoding(eos_token_id=EOS, adds_eos=True, chat=chat, pad_ids=(options.pad_id,))
    return Source(case, encoding, Policy())


def samples_of(
    ranks: list[dict[str, Any]], prompts: list[tuple[int, ...]], limit: int, wrong: list[str]
) -> Iterator[tuple[Sample, int, int]]:
    """Each sample, with its example and its round. What generation was wrongly given is added to
    `wrong`."""
    numbers = Counter[int]()
    scripted = [sample for rank in ranks for sample in rank["samples"]]
    for given in sorted(scripted, key=lambda sample: sample["round"]):
        prompt = tuple(given["prompt"])
        words = {token for token in prompt if token >= FIRST_TRACED}
        example = max(range(len(prompts)), key=lambda index: len(words & {*prompts[index]}))
        numbers[example] += 1
        name = completion_name(example, numbers[example])
        if prompt != prompts[example]:
            wrong.append(
                f"For {name}, generation is given {[*prompt]}, and not {[*prompts[example]]}."
            )
        elif not given["ends_unpadded"]:
            wrong.append(f"For {name}, generation is given a prompt that is padded on the right.")
        elif not given.get("is_continued", True):
            wrong.append(f"After its tool call, {name} goes on from other tokens than it had.")
        tokens, sampled = (tuple(given[key][:limit]) for key in ("tokens", "sampled"))
        yield (
            Sample(name=name, prompt=prompt, tokens=tokens, sampled=sampled),
            example,
            given["round"],
        )
