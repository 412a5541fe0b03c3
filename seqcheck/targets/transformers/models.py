"""Every causal architecture of transformers, tiny, on packed and padded batches.

`seqcheck script` pastes `run_model` and the functions above it.
"""

import gc
import inspect
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.errors import BadSetting, Unsupported, unknown
from seqcheck.core.observation import Crash, Observation, Recipe
from seqcheck.core.options import Options, option
from seqcheck.core.spec import Inputs, Observes, Refusal, RunsIn, TargetSpec
from seqcheck.core.step import LOGIT_SHARE, PACKED, PADDED, LogitProbe, LossProbe, Step
from seqcheck.exact.gradients import flat_gradient
from seqcheck.stand_ins.reuse import as_if_first
from seqcheck.stand_ins.transformers_flash import use_plain_flash_kernels
from seqcheck.targets.driver import BuiltIn, Job, versions
from seqcheck.targets.recipe import RecipeDriver, Record
from seqcheck.targets.trainer import releases
from seqcheck.targets.trainer.attention import FLASH
from seqcheck.targets.trainer.recipe import silence
from seqcheck.targets.whole_batches import plain_rows
from seqcheck.tiny.architectures import model_types, shrunk
from seqcheck.tiny.config_sizes import modeling_source
from seqcheck.tiny.models import VOCABULARY, fixed_seed, model_of
from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE, OTHER_PAD, PAD

Documents = list[list[int]]
TINY = "each model is tiny, with random weights, and has no dropout or auxiliary loss"
FALLBACKS = (
    "recurrent and convolution layers run in plain torch, which may refuse or ignore boundaries "
    "that their GPU kernels read"
)
EXAMPLES = (Example(prompt=2, completion=4), Example(completion=3), Example(completion=5))
"""Their lengths differ, so that there is padding, and micro-batches have unequal label counts."""


@lru_cache(maxsize=2)
def random_model(architecture: str, attention: str) -> Any:
    """Return a tiny model with all its weights random. A layer of zeros would hide its leak."""
    import torch

    flash = attention.startswith("flash")
    with fixed_seed(), torch.no_grad():
        model = model_of(architecture, "sdpa" if flash else attention)
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            elif weight.is_floating_point():
                weight += 0.2 * torch.randn_like(weight)
    if flash:  # On the CPU, a model refuses to be built with flash attention.
        model.config._attn_implementation = attention
        # In fp32, transformers asks a Linear for the dtype, and GPT-2's attention has none.
        for module in [module for module in model.modules() if hasattr(module, "c_attn")]:
            module.unused = torch.nn.Linear(1, 1)
    return model.train()


def padded(rows: Documents, value: int, side: str = "right") -> Any:
    import torch

    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)


def padded_batch(documents: Documents, pad: int = PAD, side: str = "right") -> dict[str, Any]:
    mask = padded([[1] * len(each) for each in documents], 0, side)
    return {"input_ids": padded(documents, pad, side), "attention_mask": mask}


def packed_batch(documents: Documents, boundaries: list[str]) -> dict[str, Any]:
    """Return the one row that transformers' flattening collator would make."""
    import torch

    lengths = list(map(len, documents))
    batch = {"input_ids": torch.tensor([[token for each in documents for token in each]])}
    if "position_ids" in boundaries:
        batch["position_ids"] = torch.tensor([[at for n in lengths for at in range(n)]])
    if "cu_seq_lens" in boundaries:
        for side in "qk":
            batch[f"cu_seq_lens_{side}"] = torch.tensor([0, *accumulate(lengths)]).int()
            batch[f"max_length_{side}"] = max(lengths)
    if "seq_idx" in boundaries:
        numbers = [number for number, n in enumerate(lengths) for _ in range(n)]
        batch["seq_idx"] = torch.tensor([numbers]).int()
    return batch


def logits_of(model: Any, documents: Documents, boundaries: list[str], pad: int = PAD) -> Any:
    """Run the documents in one batch, and return the logits of each."""
    import torch

    if boundaries == ["right_padding"]:
        batch = padded_batch(documents, pad)
    elif boundaries == ["left_padding"]:
        batch = padded_batch(documents, pad, "left")
        if "position_ids" in inspect.signature(model.forward).parameters:  # As `generate` does.
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    else:
        batch = packed_batch(documents, boundaries)
    is_token = batch.get("attention_mask", torch.ones_like(batch["input_ids"])) == 1
    with torch.no_grad():
        logits = model(**batch, use_cache=False).logits
    return logits[is_token].split(list(map(len, documents)))


def differences(found: list[Any], due: list[Any]) -> list[list[float]]:
    """Return the largest difference at each position, as a share of the logits' spread.

    An absolute difference would not do, since some architectures scale their logits down.
    """
    pairs = zip(found, due, strict=True)
    return [((a - b).abs().amax(-1) / b.std()).tolist() for a, b in pairs]


def is_rounding(errors: list[list[float]]) -> bool:
    return all(error <= LOGIT_SHARE for document in errors for error in document)


def against_alone(model: Any, documents: Documents, boundaries: list[str]) -> list[list[float]]:
    """Return how far each document's logits in the batch are from its logits when run alone."""
    if not boundaries:  # A causal model gives a document's start the same logits without its end.
        other = [*documents[0][:-2], OTHER_PAD, OTHER_PAD]
        found, due = ([logits_of(model, [each], [])[0][:-2]] for each in (documents[0], other))
        return differences(found, due)
    own = [kind for kind in boundaries if kind == "position_ids" or kind.endswith("padding")]
    found = logits_of(model, documents, boundaries)
    return differences(found, [logits_of(model, [each], own)[0] for each in documents])


def probe_logits(model: Any, documents: Documents, boundaries: list[str]) -> dict[str, Any]:
    """Compare the documents in one batch with each alone. Return fields of a `LogitProbe`."""
    errors = against_alone(model, documents, boundaries)
    if is_rounding(errors):
        return {"errors": errors, "reads_others": False}
    # Rounding can tip a router's choice of expert, but hardly again on other tokens.
    others = [[VOCABULARY + FIRST_TRACED - 1 - token for token in each] for each in documents]
    if is_rounding(again := against_alone(model, others, boundaries)):
        return {"errors": again, "reads_others": False}
    changed = logits_of(model, [others[0], *documents[1:]], boundaries, OTHER_PAD)
    moved = differences(changed[1:], logits_of(model, documents, boundaries)[1:])
    return {"errors": errors, "reads_others": not is_rounding(moved)}


def measure_isolation(model: Any, documents: Documents, boundaries: list[str]) -> dict[str, Any]:
    """Return every field of a `LogitProbe` but the model's type."""
    config = model.config.get_text_config()
    kernels = re.search(r"causal_conv1d|mamba_ssm|\bfla\b", modeling_source(config))
    return probe_logits(model, documents, boundaries) | {
        "attention": config._attn_implementation or model.config._attn_implementation,
        "boundaries": boundaries,
        "has_gpu_kernels": bool(kernels),
    }


def summed_loss(model: Any, batch: dict[str, Any], shift: int = 1) -> tuple[Any, int]:
    """Return the summed cross-entropy of the labels `shift` places ahead, and their count."""
    from torch.nn.functional import cross_entropy

    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    labels = batch["labels"][:, shift:]
    logits = logits[:, : labels.shape[1]].flatten(0, 1)
    return cross_entropy(logits, labels.flatten(), reduction="sum"), int((labels >= 0).sum())


def trainer_step(model: Any, batches: list[dict[str, Any]]) -> tuple[Any, int | None]:
    """Run one real Trainer step. Return its gradient, and the `num_items_in_batch` it passed."""
    import torch
    import transformers

    # With no learning rate, the next case gets the same weights.
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    gradients = []
    counts = []
    optimizer.register_step_pre_hook(lambda *_: gradients.append(flat_gradient(model)))
    hook = model.register_forward_pre_hook(
        lambda _, __, given: counts.append(given.get("num_items_in_batch")), with_kwargs=True
    )
    with hook, tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            output_dir=folder, use_cpu=True, report_to=[], save_strategy="no", max_steps=1,
            per_device_train_batch_size=1, gradient_accumulation_steps=len(batches),
            max_grad_norm=0, remove_unused_columns=False, dataloader_pin_memory=False,
        )  # fmt: skip
        trainer = transformers.Trainer(
            model, arguments, lambda rows: dict(rows[0]), batches, optimizers=(optimizer, None)
        )
        silence(trainer)
        trainer.train()
    return gradients[0], None if counts[0] is None else int(counts[0])


def probe_loss(model: Any, rows: list[Row], accumulation: int) -> dict[str, Any]:
    """Compare a Trainer's step with the usual cross-entropy. Return fields of a `LossProbe`."""
    import torch

    batches = []
    for first in range(accumulation):
        own_rows = rows[first::accumulation]
        labels = padded([row["labels"] for row in own_rows], IGNORE)
        batches.append(padded_batch([row["input_ids"] for row in own_rows]) | {"labels": labels})
    found, counted = trainer_step(model, batches)
    sums, counts = zip(*(summed_loss(model, batch) for batch in batches), strict=True)
    # A model that is told no count is documented to average each micro-batch by itself.
    divisors = [sum(counts) if counted else count * accumulation for count in counts]
    total: Any = sum(loss / divisor for loss, divisor in zip(sums, divisors, strict=True))
    total.backward()
    due = flat_gradient(model)
    model.zero_grad()

    with torch.no_grad():
        own = model(**batches[0]).loss
        means = (torch.div(*summed_loss(model, batches[0], shift)) for shift in range(3))
        shift = next((n for n, mean in enumerate(means) if mean.isclose(own, 1e-5)), None)
        told = model(**batches[0], num_items_in_batch=torch.tensor(1)).loss if counted else own
    return {
        "gradient_error": float((found - due).norm() / due.norm()),
        "scale": float(found @ due / (due @ due)),
        "shift": shift,
        "targets": sum(counts),
        "counted": counted,
        "uses_count": not told.isclose(own),
    }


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
    """Record as the `probe` what `probe_loss` measures, or with no accumulation the isolation."""
    record.is_building = True  # A model may refuse an attention backend, or a kind of boundary.
    model = random_model(architecture, attention)
    documents = [row["input_ids"] for row in rows]
    if accumulation:
        record.is_building = False
        record.probe = probe_loss(model, rows, accumulation)
    else:
        try:
            record.probe = measure_isolation(model, documents, boundaries)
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

        types = model_types()
        if (chosen := job.settings.get("model_type")) not in (None, *types):
            raise BadSetting(*unknown("model_type", str(chosen), types).args)
        # transformers has fetched its kernels through one function since 4.56.0.
        flash = releases.ONE_FLASH_LOADER.holds
        if flash:
            use_plain_flash_kernels()
            self.setup = [Recipe.of(use_plain_flash_kernels)]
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
            stand_ins=(TINY, FALLBACKS),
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
        return Observation(), Recipe.of(
            run_model,
            architecture=architecture_of(chosen.model_type or "llama"),
            attention=chosen.attn_implementation,
            rows=rows_of(case.examples),
            boundaries=list(PACKED.get(kind, [kind])) if kind else [],
            accumulation=chosen.gradient_accumulation_steps,
        )

    def finish(self, case: Case, seen: Observation, record: Record) -> None:
        measured: Any = record.probe | {"model_type": case.options.get("model_type", "llama")}
        if "errors" in measured:
            seen.steps = [Step(attention=LogitProbe(**measured))]
        elif record.probe:
            seen.steps = [Step(gradient=LossProbe(**measured))]


TARGET = BuiltIn(
    name="transformers.models",
    summary="Each causal architecture, tiny, on packed and padded batches",
    load=Models,
    libraries=("transformers", "accelerate"),
    trains=False,
    # Any architecture may lack a way to take packed rows. Each must take padded ones.
    refusals=(Refusal("No tiny model of type"), Refusal("", {"boundaries": tuple(PACKED)})),
)
