"""TRL's DPOTrainer, on text and on images."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import (
    EXTRA_KEY,
    TRUNCATION_MODE,
    like,
    max_length,
    option,
    pad_to_multiple_of,
)
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.exact.gradients import DPO_BETA
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.trainer.attention import is_flash
from seqcheck.targets.trainer.driver import TrainerDriver, fits_model, those_in_force
from seqcheck.targets.trainer.options import SIZED, Needs, split_for_losses
from seqcheck.targets.trl import chat_markup
from seqcheck.targets.trl.preferences import (
    OF_PAIRED_ROWS,
    OF_PRECOMPUTING,
    PRECOMPUTES,
    PreferenceOptions,
    can_precompute,
    preference_stand_ins,
)
from seqcheck.targets.trl.trl_releases import (
    DEFAULT_MAX_LENGTH,
    DPO_REWRITTEN,
    DPO_TRUNCATES_IN_COLLATOR,
    DROPS_UNSUPERVISED,
    TRL_LIBRARIES,
)
from seqcheck.trace.rows import text_rows

CHAT = ("conversational",)
TEXT_FORMATS = ("text", *CHAT)
ONLY_TEXT: Needs = {"format": TEXT_FORMATS}
OTHER_LOSS: Needs = {"loss_type": ("ipo", "robust")}


@dataclass(frozen=True, kw_only=True)
class DpoOptions(PreferenceOptions):
    format: str = option(*TEXT_FORMATS, "vision")
    """`vision` only collates, with one image of one token in each row. `images` trains."""
    max_length: int | None = like(max_length(DEFAULT_MAX_LENGTH))
    truncation_mode: Literal["keep_start", "keep_end"] = like(TRUNCATION_MODE, needs=ONLY_TEXT)
    padding_free: bool = option(False, True)
    pad_to_multiple_of: int | None = like(pad_to_multiple_of())
    add_bos_token: bool = option(False, True, needs=ONLY_TEXT)
    template: str | None = option(None)
    precompute_ref_log_probs: bool = option(False, False, True, needs=ONLY_TEXT | SIZED)
    precompute_ref_batch_size: int | None = option(None, 3, size=True, needs=PRECOMPUTES)
    ref_model: bool = option(True, False, needs=PRECOMPUTES)
    """With no reference model, the untrained model gives the reference's log-probabilities."""
    extra_key: bool = like(EXTRA_KEY, crossed_with=("format",))
    loss_type: str = option("sigmoid", "sigmoid", "sigmoid", "ipo", "robust", needs=ONLY_TEXT)
    """The config lists no choices. `ipo` stands for the losses that divide by a length."""
    ld_alpha: float | None = option(None, 0.5, needs=OTHER_LOSS)
    use_weighting: bool = option(False, True, needs=OTHER_LOSS)
    f_divergence_type: str = option("reverse_kl", "js_divergence", needs=OTHER_LOSS)
    label_smoothing: float = option(0.0, 0.25, needs={"loss_type": ("robust",)})


class Dpo(TrainerDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        super().__init__(job, "trl", "DPOTrainer", "DPOConfig", trainer)
        rewritten = DPO_REWRITTEN.holds
        one_rank = job.layout.world_size == 1
        images = rewritten and self.images_option(
            "grid",
            "fixed",
            "unused",
            **ONLY_TEXT,
            truncation_mode=("keep_start",),
            add_bos_token=(False,),
            precompute_ref_log_probs=(False,),
            loss_type=("sigmoid",),
        )
        formats = (*TEXT_FORMATS, "vision") if rewritten and versions("pillow") else TEXT_FORMATS
        own = chat_markup.chosen_template(job)
        self.spec = self.trainer_spec(
            DpoOptions,
            {
                "format": chat_markup.formats_for(job, formats, CHAT),
                "template": chat_markup.template_option(
                    job, {"format": CHAT}, chat_markup.with_images(images)
                ),
                "padding_free": "padding_free" in self.config and not rewritten,
                "add_bos_token": rewritten,
                "images": images,
                # A loss with no formula here is compared with itself, on one rank.
                "loss_type": one_rank or ("sigmoid",),
                "one_micro_batch": one_rank and split_for_losses(*OTHER_LOSS["loss_type"]),
                # Under FSDP, TRL would load a reference from the model's path, and it has none.
                "ref_model": "fsdp" not in self.engine.name,
                "ld_alpha": "ld_alpha" in self.config,
            },
            Inputs(kinds=("preference",), adds_eos=True),
            preference_stand_ins(job) + those_in_force({chat_markup.WORD_LEVEL: own}),
            streams=rewritten,
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = DpoOptions.of(self.spec.values(case))
        vision = options.format == "vision"
        images = "single" if vision else options.image_style
        # A large case does not reach the forward pass, where older releases truncate text.
        shows_truncation = DPO_TRUNCATES_IN_COLLATOR.holds or images or fits_model(case, options)
        seen = options.observation(
            options.add_bos_token,
            images,
            truncation_mode=options.truncation_mode if shows_truncation else "any",
            drops_unsupervised=DROPS_UNSUPERVISED.holds,
        )
        encoding = replace(seen.encoding, pad_ids=(options.pad_id,))
        seen.encoding = chat_markup.under_template(options.template, case, encoding)
        if options.padding_free and not is_flash(options.attn_implementation):
            seen.judges = "batches"  # Padding-free DPO is documented to need flash attention.
        config: dict[str, Any] = {"beta": DPO_BETA, "max_prompt_length": None}
        for name in {"loss_type", "f_divergence_type"} - case.options.keys():
            config[name] = self.config[name].default  # Some releases have a list or an enum here.
        precomputes = options.precompute_ref_log_probs and can_precompute(case, options)
        config["precompute_ref_log_probs"] = precomputes
        return self.planned(
            case,
            seen,
            options,
            # The vision collator takes its text as it is, so the rows bring their own EOS.
            partial(text_rows, split=True, terminated=bool(images)),
            config,
            extent="collate" if vision else "train",
            # Unless it precomputes, TRL loads a missing reference from a path, and there is none.
            ref_model=options.ref_model or not precomputes,
        )

    def knows_loss(self, case: Case, policy: Policy) -> bool:
        return "loss_type" not in case.options


TARGET = BuiltIn(
    name="trl.dpo",
    summary="DPOTrainer: pairs of text or with images, truncation and loss",
    load=Dpo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
    refusals=(*OF_PAIRED_ROWS, *OF_PRECOMPUTING),
)
