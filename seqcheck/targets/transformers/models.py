"""Every causal architecture of transformers, tiny, on packed and padded batches."""

import gc
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import BadSetting, Unsupported, unknown
from seqcheck.core.observation import Crash, Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.spec import Inputs, Observes, Refusal, RunsIn, TargetSpec
from seqcheck.core.step import PACKED, PADDED, LogitProbe, LossProbe, Step
from seqcheck.stand_ins import cpu_patches
from seqcheck.stand_ins.flash_attention_kernels import use_plain_flash_kernels
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import releases
from seqcheck.targets.trainer.attention import FLASH
from seqcheck.targets.transformers.probing import (
    padded_batch,
    probe_logits,
    probe_loss,
    random_model,
)
from seqcheck.targets.whole_batches import plain_rows
from seqcheck.tiny.architectures import shrunk
from seqcheck.tiny.config_sizes import modeling_source
from seqcheck.trace.rows import Row

TINY = "each model is tiny, with random weights, and has no dropout or auxiliary loss"
FALLBACKS = (
    "recurrent and convolution layers run in plain torch, which may refuse or ignore boundaries "
    "that their GPU kernels read"
)
EXAMPLES = (Example(prompt=2, completion=4), Example(completion=3), Example(completion=5))
"""Their lengths differ, so that there is padding, and micro-batches have unequal label counts."""


@dataclass(frozen=True, kw_only=True)
class ModelOptions(Options):
    """Options whose default is None appear in the trigger whenever a case sets them."""

    model_type: str | None = option(None)
    boundaries: str | None = option(None, *PACKED, *PADDED)
    attn_implementation: str = option("sdpa", "eager", FLASH)
    gradient_accumulation_steps: int | None = option(
        None, 1, 2, needs={"boundaries": ("right_padding",)}
    )


def run_model(
    record: Record,
    architecture: str,
    attention: str,
    rows: list[Row],
    boundaries: list[str],
    accumulation: int | None,
) -> None:
    """Record as the `probe` what `probe_loss` measures, or with no accumulation `probe_logits`."""
    record.is_building = True  # A model may refuse an attention backend, or a kind of boundary.
    model = random_model(architecture, attention)
    documents = [row["input_ids"] for row in rows]
    if accumulation:
        record.is_building = False
        record.probe = probe_loss(model, rows, accumulation)
    else:
        try:
            record.probe = probe_logits(model, documents, boundaries)
        except TypeError as error:
            if re.search(r"unexpected keyword argument '(position_ids|cu_seq|seq_idx)", str(error)):
                raise NotImplementedError(str(error)) from None
            raise
    record.add_collated(padded_batch(documents))


def rows_of(examples: tuple[Example, ...]) -> list[Row]:
    return plain_rows(Case(examples=examples))


def has_flash_path(architecture: str) -> bool:
    """Return whether the model chooses its attention kernel as it runs. Older models cannot."""
    model = random_model(architecture, "sdpa")
    flags = ("_supports_attention_backend", "_supports_flash_attn")
    return all(getattr(model, flag, False) for flag in flags)


def logit_probe(
    model_type: str, architecture: str, attention: str, boundaries: list[str], measured: Any
) -> LogitProbe:
    config = random_model(architecture, attention).config.get_text_config()
    kernels = re.search(r"causal_conv1d|mamba_ssm|\bfla\b", modeling_source(config))
    return LogitProbe(
        model_type=model_type,
        attention=config._attn_implementation or attention,
        boundaries=boundaries,
        has_gpu_kernels=bool(kernels),
        **measured,
    )


@cache
def architecture_of(model_type: str) -> str | Crash:
    """Return a tiny form of the model type, or a refusal if none can be built."""
    try:
        return shrunk(model_type)
    except Unsupported as error:
        return Crash(message=str(error), cause=f"no tiny {model_type}", refusal=True)
    finally:
        # Accelerate collects garbage in each step, and would scan every architecture imported yet.
        random_model.cache_clear()
        gc.collect()
        gc.freeze()


def _batches(flash: bool) -> Iterator[dict[str, Value]]:
    """Yield the options of each kind of batch to try.

    The simplest come first, since a finding accounts for later cases that have its options.
    """
    yield {}
    for kind in (*PACKED, *PADDED):
        yield {"boundaries": kind}
    for steps in (1, 2):
        yield {"boundaries": "right_padding", "gradient_accumulation_steps": steps}
    if flash:
        for kind in ("position_ids", "all"):
            yield {"boundaries": kind, "attn_implementation": FLASH}


class Models(RecipeDriver):
    around_each_case = staticmethod(as_if_first)

    def __init__(self, job: Job) -> None:
        from transformers import Trainer  # noqa: F401
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        types = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
        if (chosen := job.settings.get("model_type")) not in (None, *types):
            raise BadSetting(*unknown("model_type", str(chosen), types).args)
        # transformers has fetched its kernels through one function since 4.56.0.
        flash = releases.ONE_FLASH_LOADER.holds
        if flash:
            use_plain_flash_kernels()
        cases = tuple(
            Case(examples=EXAMPLES, options={"model_type": model_type, **batch})
            for model_type in ([chosen] if chosen else types)
            for batch in _batches(flash)
        )
        self.spec = TargetSpec(
            options=ModelOptions.offered(
                model_type=(None, *types), attn_implementation=flash or ("sdpa", "eager")
            ),
            observes=Observes.MODEL,
            inputs=Inputs(cases=cases, longest_row=0, many_rows=False, empty_rows=False),
            process=RunsIn.WORKER,
            max_examples=len(cases),
            slow=True,
            versions=versions("transformers", "accelerate", "torch"),
            stand_ins=(TINY, FALLBACKS, *([cpu_patches.FLASH_KERNELS] if flash else [])),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        chosen = ModelOptions.of(self.spec.values(case))
        architecture = architecture_of(chosen.model_type or "llama")
        if isinstance(architecture, Crash):
            return Observation(crash=architecture)
        if chosen.attn_implementation == FLASH and not has_flash_path(architecture):
            return Observation()
        return super().observe(case, rank)

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        chosen = ModelOptions.of(self.spec.values(case))
        kind = chosen.boundaries
        recipe = Recipe.of(
            run_model,
            architecture=architecture_of(chosen.model_type or "llama"),
            attention=chosen.attn_implementation,
            rows=rows_of(case.examples),
            boundaries=list(PACKED.get(kind, [kind])) if kind else [],
            accumulation=chosen.gradient_accumulation_steps,
        )
        return Observation(), recipe.after(*cpu_patches.setup(self.spec.stand_ins))

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        given = self.plan(case)[1].arguments
        model_type = str(case.options.get("model_type", "llama"))
        if record.probe and given["accumulation"]:
            seen.steps = [Step(gradient=LossProbe(model_type=model_type, **record.probe))]
        elif record.probe:
            how = (given["architecture"], given["attention"], given["boundaries"])
            seen.steps = [Step(attention=logit_probe(model_type, *how, record.probe))]


TARGET = BuiltIn(
    name="transformers.models",
    summary="Each causal architecture, tiny, on packed and padded batches",
    load=Models,
    libraries=("transformers", "accelerate"),
    trains=False,
    # Any architecture may lack a way to take packed rows. Each must take padded ones.
    refusals=(Refusal("No tiny model of type"), Refusal("", {"boundaries": tuple(PACKED)})),
)
