"""TRL's SFTTrainer, from raw rows to its gradient."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import (
    EXTRA_KEY,
    TRUNCATION_MODE,
    like,
    max_length,
    option,
    pad_to_multiple_of,
)
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Refusal
from seqcheck.stand_ins import cpu_patches
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trainer.image_cases import images_option
from seqcheck.targets.trainer.options import (
    EVALUATES,
    ONE_RUN,
    PLAIN_LOADER,
    TRAINS,
    LoopOptions,
    Needs,
    choices_of,
    for_other_losses,
    trainer_spec,
)
from seqcheck.targets.trl import trl_releases
from seqcheck.targets.trl.trl_releases import DEFAULT_MAX_LENGTH, packing_policy, packing_strategies
from seqcheck.trace.rows import Row, text_rows, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

TEXT = ("text", "prompt_completion")
CHAT = ("messages", "conversational_prompt_completion")
PACKS_IDS_ONCE: Needs = {
    "format": ("input_ids",),
    "packing": (True,),
    **PLAIN_LOADER,
    **ONE_RUN,
    **TRAINS,
}
"""Where `dataset_num_proc` is varied. Each `map` starts new processes, so only one is run."""
CROSS_ENTROPY = ("nll", "chunked_nll")
SPLIT = ("prompt_completion", "conversational_prompt_completion")


@dataclass(frozen=True, kw_only=True)
class SftOptions(LoopOptions):
    format: str = option(*TEXT, *CHAT, "input_ids", "completion_mask", "labels")
    max_length: int | None = like(max_length(DEFAULT_MAX_LENGTH, optional=False))
    packing: bool = option(False, True)
    packing_strategy: str = option("bfd", "bfd_split", "wrapped", needs={"packing": (True,)})
    truncation_mode: Literal["keep_start", "keep_end"] = like(
        TRUNCATION_MODE, needs={"packing": (False,)}
    )
    padding_free: bool = option(False, True)
    pad_to_multiple_of: int | None = like(pad_to_multiple_of())
    assistant_only_loss: bool = option(False, True, needs={"format": ("messages",)})
    completion_only_loss: bool | None = option(
        None, None, None, False, open=True, needs={"format": SPLIT}
    )
    add_bos_token: bool = option(False, True, needs={"format": (*TEXT, *CHAT)})
    ends_with_eos: bool = option(False, True, needs={"format": TEXT})
    extra_key: bool = like(EXTRA_KEY)
    dataset_text_field: str = option("text", "body", needs={"format": ("text",)})
    shuffle_dataset: bool = option(False, False, True)
    dataset_num_proc: int | None = option(None, 2, size=True, slow=True, needs=PACKS_IDS_ONCE)
    """Each process packs its own part of the dataset."""
    eval_packing: bool | None = option(None, False, True, needs=EVALUATES)
    loss_type: str = option("nll")
    label_smoothing_factor: float = option(0.0, 0.0, 0.0, 0.0, 0.25)

    @property
    def packs(self) -> bool:
        return self.packing if self.eval_packing is None else self.eval_packing


class Sft(TrainerDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        super().__init__("trl", "SFTTrainer", "SFTConfig", trainer)
        self.strategies = packing_strategies()
        self.runs_flat = trl_releases.SFT_RUNS_FLAT.holds
        masks = ["completion_mask"] if self.has("completion_only_loss") else []
        later = ("truncation_mode", "padding_free", "assistant_only_loss", "completion_only_loss")
        losses = choices_of(self.config, "loss_type")
        if not isinstance(losses, bool) and job.layout.world_size > 1:
            # A loss with no formula here is compared with itself, on one rank.
            losses = tuple(loss for loss in losses if loss in CROSS_ENTROPY)
        self.spec = trainer_spec(
            job,
            self.config,
            SftOptions,
            {
                # No option turns `labels` on, so a release that ignores them gives no sign.
                "format": (*TEXT, *CHAT, "input_ids", *masks, "labels"),
                "packing_strategy": tuple(self.strategies),
                "pad_to_multiple_of": self.pad_multiple(job),
                **self.where_present(*later, "shuffle_dataset"),
                "loss_type": losses,
                "images": images_option(
                    job,
                    ("grid", "fixed", "single", "unused")
                    if trl_releases.SFT_TAKES_IMAGES.holds
                    else (),
                    format=(*TEXT, *CHAT),
                    truncation_mode=("keep_start",),
                    label_smoothing_factor=(0.0,),
                    dataset_text_field=("text",),
                    **dict.fromkeys(("packing", "padding_free", "add_bos_token"), (False,)),
                ),
                "one_micro_batch": for_other_losses(losses, CROSS_ENTROPY),
                "label_smoothing_factor": job.layout.world_size == job.layout.dp,
                "dataset_num_proc": job.layout.world_size == 1,
            },
            streams=trl_releases.SFT_STREAMS.holds,
            max_examples=80,
            inputs=Inputs(adds_eos=True, chat_formats=CHAT),
            own_stand_ins=trl_releases.triton_stand_ins()
            + (() if self.runs_flat else (cpu_patches.FLASH_ATTENTION,)),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = SftOptions.of(self.spec.values(case))
        form = options.format
        strategy = options.packing_strategy if options.packs else None
        if (
            options.padding_free
            and not (strategy or options.packing)
            and "max_length" not in case.options
        ):
            # Some releases take padding-free batches only with no limit.
            options = replace(options, max_length=None)
        policy = Policy(
            max_length=options.max_length,
            truncation_mode="keep_start" if strategy else options.truncation_mode,
            pad_to_multiple_of=options.pad_to_multiple_of,
            drops_unsupervised=trl_releases.DROPS_UNSUPERVISED.holds,
            **packing_policy(strategy),
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=form in (*TEXT, *CHAT),
            bos=options.add_bos_token,
            chat=form in CHAT,
            supervise=self._supervised(options),
            images=options.image_style,
        )

        def rows(source: Source) -> list[Row]:
            if encoding.adds_eos:
                # The vision collator takes a text as it is, so those rows bring their EOS.
                terminated = options.ends_with_eos or bool(encoding.images)
                made = text_rows(source, split=form in SPLIT, terminated=terminated)
            else:
                made = token_rows(source, None if form == "input_ids" else form)
            if options.dataset_text_field != "text":
                return [{options.dataset_text_field: row["text"]} for row in made]
            return made

        config: dict[str, Any] = {"packing_strategy": self.strategies[options.packing_strategy]}
        if self.has("loss_type") and "loss_type" not in case.options:
            config["loss_type"] = self.config["loss_type"].default
        if form == "completion_mask":
            config["completion_only_loss"] = True
        if not self.has("max_length"):  # 0.16.0 renamed it.
            config["max_seq_length"] = options.max_length
        flat = options.padding_free or strategy not in (None, "wrapped")
        needs_flash = flat and not self.runs_flat
        seen = Observation(policy=policy, encoding=encoding)
        return self.planned(
            case,
            seen,
            options,
            rows,
            config,
            extent="collate" if needs_flash else "train",
            claims_flash=needs_flash,
        )

    def objective(self, case: Case, seen: Observation, reference_model: Any) -> Any:
        is_known = case.options.get("loss_type", "nll") in CROSS_ENTROPY
        # With smoothing the model is given no labels, and at a join either of two would be right.
        is_known &= not (seen.policy.cross_documents and "label_smoothing_factor" in case.options)
        return super().objective(case, seen, reference_model) if is_known else None

    def _supervised(self, options: SftOptions) -> Any:
        """Return which tokens should be trained on, as `Encoding.supervise` names them."""
        if options.format in ("labels", "completion_mask") or options.assistant_only_loss:
            return "completions"
        masks_prompts = (
            self.has("completion_only_loss") and options.completion_only_loss is not False
        )
        return "last_completion" if options.format in SPLIT and masks_prompts else "all"


TARGET = BuiltIn(
    name="trl.sft",
    summary="SFTTrainer: tokenising, packing, collation and loss",
    load=Sft,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
    refusals=(
        Refusal("with_transform", {"dataset_storage": ("transform",)}),
        Refusal("Packing is not compatible with context parallelism", {"packing": (True,)}),
    ),
)
