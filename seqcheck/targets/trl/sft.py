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
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.named_templates import marks_answers
from seqcheck.targets.trainer.driver import TrainerDriver, those_in_force
from seqcheck.targets.trainer.options import (
    EVALUATES,
    ONE_RUN,
    PLAIN_LOADER,
    TRAINS,
    LoopOptions,
    Needs,
    split_for_losses,
)
from seqcheck.targets.trl import chat_markup
from seqcheck.targets.trl.trl_releases import (
    DEFAULT_MAX_LENGTH,
    DROPS_UNSUPERVISED,
    SFT_RUNS_FLAT,
    SFT_STREAMS,
    SFT_TAKES_IMAGES,
    TRL_LIBRARIES,
    packing_policy,
    packing_strategies,
    triton_stand_ins,
)
from seqcheck.trace.rows import Row, text_rows, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS

TEXT = ("text", "prompt_completion")
CHAT = ("messages", "conversational_prompt_completion")
RAW = TEXT + CHAT
"""The formats that the trainer must tokenise."""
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
CLAIMS_FLASH = "for flat batches the model claims to have flash attention, and is not run"


@dataclass(frozen=True, kw_only=True)
class SftOptions(LoopOptions):
    format: str = option(*RAW, "input_ids", "completion_mask", "labels")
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
    add_bos_token: bool = option(False, True, needs={"format": RAW})
    ends_with_eos: bool = option(False, True, needs={"format": TEXT})
    extra_key: bool = like(EXTRA_KEY)
    template: str | None = option(None)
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
        super().__init__(job, "trl", "SFTTrainer", "SFTConfig", trainer)
        self.strategies = packing_strategies()
        masks = ["completion_mask"] if "completion_only_loss" in self.config else []
        later = ("truncation_mode", "padding_free", "assistant_only_loss", "completion_only_loss")
        one_rank = job.layout.world_size == 1
        # A loss with no formula here is compared with itself, on one rank.
        losses = tuple(n for n in self.choices_of("loss_type") if one_rank or n in CROSS_ENTROPY)
        images = self.images_option(
            "grid",
            "fixed",
            "single",
            "unused",
            format=RAW,
            truncation_mode=("keep_start",),
            label_smoothing_factor=(0.0,),
            dataset_text_field=("text",),
            **dict.fromkeys(("packing", "padding_free", "add_bos_token"), (False,)),
        )
        images = SFT_TAKES_IMAGES.holds and images
        own = chat_markup.chosen_template(job)
        unpacked: Needs = {"format": CHAT, "packing": (False,), "eval_packing": (None, False)}
        self.spec = self.trainer_spec(
            SftOptions,
            {
                # No option turns `labels` on, so a release that ignores them gives no sign.
                "format": chat_markup.formats_for(job, (*RAW, "input_ids", *masks, "labels"), CHAT),
                "template": chat_markup.template_option(
                    job, unpacked, chat_markup.with_images(images)
                ),
                "packing_strategy": tuple(self.strategies),
                **self.where_present(*later, "shuffle_dataset"),
                # TRL would swap in another template, which `transformers.templates` checks.
                **({"assistant_only_loss": False} if own and not marks_answers(own.text) else {}),
                "loss_type": losses or False,
                "images": images,
                "one_micro_batch": split_for_losses(*(n for n in losses if n not in CROSS_ENTROPY)),
                "label_smoothing_factor": not self.engine.sharding,
                "dataset_num_proc": one_rank,
            },
            # A real template may refuse system prompts and tools.
            Inputs(adds_eos=True, chat_formats=() if own else CHAT),
            triton_stand_ins()
            + those_in_force({CLAIMS_FLASH: not SFT_RUNS_FLAT.holds, chat_markup.WORD_LEVEL: own}),
            streams=SFT_STREAMS.holds,
            max_examples=80,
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
            drops_unsupervised=DROPS_UNSUPERVISED.holds,
            **packing_policy(strategy),
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=form in RAW,
            bos=options.add_bos_token,
            chat=form in CHAT,
            supervise=self._supervised(options),
            images=options.image_style,
            pad_ids=(options.pad_id,),
        )
        encoding = chat_markup.under_template(options.template, case, encoding)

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
        if "loss_type" in self.config and "loss_type" not in case.options:
            config["loss_type"] = self.config["loss_type"].default
        if form == "completion_mask":
            config["completion_only_loss"] = True
        if "max_length" not in self.config:  # 0.16.0 renamed it.
            config["max_seq_length"] = options.max_length
        flat = options.padding_free or strategy not in (None, "wrapped")
        needs_flash = flat and not SFT_RUNS_FLAT.holds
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

    def knows_loss(self, case: Case, policy: Policy) -> bool:
        is_known = case.options.get("loss_type", "nll") in CROSS_ENTROPY
        # With smoothing the model is given no labels, and at a join either of two would be right.
        is_known &= not (policy.cross_documents and "label_smoothing_factor" in case.options)
        return is_known and super().knows_loss(case, policy)

    def _supervised(self, options: SftOptions) -> Any:
        """Return which tokens should be trained on, as `Encoding.supervise` names them."""
        if options.format in ("labels", "completion_mask") or options.assistant_only_loss:
            return "completions"
        masks_prompts = (
            "completion_only_loss" in self.config and options.completion_only_loss is not False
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
