"""Measures a tiny model on packed and padded batches. `seqcheck script` pastes these."""

import inspect
import json
import tempfile
from functools import lru_cache
from itertools import accumulate
from typing import Any

from seqcheck.core.step import LOGIT_SHARE
from seqcheck.targets.trainer.recipe import silence
from seqcheck.tiny.models import VOCABULARY, fixed_seed, model_of_type
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE, OTHER_PAD, PAD

Documents = list[list[int]]


@lru_cache(maxsize=2)
def random_model(architecture: str, attention: str) -> Any:
    """Return a tiny model with all its weights random. A layer of zeros would hide its leak."""
    import torch

    flash = attention.startswith("flash")
    with fixed_seed(), torch.no_grad():
        model = model_of_type("sdpa" if flash else attention, **json.loads(architecture))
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


def as_inputs(model: Any, documents: Documents, boundaries: list[str], pad: int = PAD) -> Any:
    """Return the batch that transformers' collators would make, and each document's start in it."""
    import torch

    lengths = list(map(len, documents))
    if {"right_padding", "left_padding"} & {*boundaries}:
        width = max(lengths)
        left = "left_padding" in boundaries
        starts = [(row, width - n if left else 0) for row, n in enumerate(lengths)]
        ids = torch.full((len(documents), width), pad)
        mask = torch.zeros_like(ids)
        for (row, start), document in zip(starts, documents, strict=True):
            ids[row, start : start + len(document)] = torch.tensor(document)
            mask[row, start : start + len(document)] = 1
        inputs = {"input_ids": ids, "attention_mask": mask}
        if left and "position_ids" in inspect.signature(model.forward).parameters:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)  # As `generate` does.
        return inputs, starts
    ends = [0, *accumulate(lengths)]
    inputs = {"input_ids": torch.tensor([[token for each in documents for token in each]])}
    if "position_ids" in boundaries:
        inputs["position_ids"] = torch.tensor([[at for n in lengths for at in range(n)]])
    if "cu_seq_lens" in boundaries:
        for side in "qk":
            inputs[f"cu_seq_lens_{side}"] = torch.tensor(ends, dtype=torch.int32)
            inputs[f"max_length_{side}"] = max(lengths)
    if "seq_idx" in boundaries:
        numbers = [number for number, n in enumerate(lengths) for _ in range(n)]
        inputs["seq_idx"] = torch.tensor([numbers], dtype=torch.int32)
    return inputs, [(0, start) for start in ends[:-1]]


def logits_of(model: Any, documents: Documents, boundaries: list[str], pad: int = PAD) -> list[Any]:
    import torch

    inputs, starts = as_inputs(model, documents, boundaries, pad)
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits
    places = zip(starts, documents, strict=True)
    return [logits[row, start : start + len(each)] for (row, start), each in places]


def differences(found: list[Any], due: list[Any]) -> list[list[float]]:
    """Return the largest difference at each position, as a share of the logits' spread.

    An absolute difference would not do, since some architectures scale their logits down.
    """
    pairs = zip(found, due, strict=True)
    return [((a[: len(b)] - b).abs().amax(-1) / b.std()).tolist() for a, b in pairs]


def is_rounding(errors: list[list[float]]) -> bool:
    return all(error <= LOGIT_SHARE for document in errors for error in document)


def against_alone(model: Any, documents: Documents, boundaries: list[str]) -> list[list[float]]:
    """Return how far each document's logits in the batch are from its logits when run alone."""
    if not boundaries:  # A causal model gives a document's start the same logits without its end.
        start = documents[0][:-2]
        other = [*documents[0][:-2], OTHER_PAD, OTHER_PAD]
        found, due = (logits_of(model, [each], [])[0] for each in (documents[0], other))
        return differences([found], [due[: len(start)]])
    own = [kind for kind in boundaries if kind == "position_ids" or kind.endswith("padding")]
    found = logits_of(model, documents, boundaries)
    return differences(found, [logits_of(model, [each], own)[0] for each in documents])


def probe_logits(model: Any, documents: Documents, boundaries: list[str]) -> dict[str, Any]:
    """The `errors` and `reads_others` of a `LogitProbe`."""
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


def summed_loss(model: Any, batch: dict[str, Any], shift: int = 1) -> tuple[Any, int]:
    """Return the summed cross-entropy of the labels `shift` places ahead, and their count."""
    from torch.nn.functional import cross_entropy

    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    targets = batch["labels"][:, shift:]
    logits = logits[:, : targets.shape[1]].flatten(0, 1)
    return cross_entropy(logits, targets.flatten(), reduction="sum"), int((targets >= 0).sum())


def flat_gradient(model: Any) -> Any:
    import torch

    parts = [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]
    return torch.cat([part.flatten() for part in parts]).double()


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


def probe_loss(model: Any, rows: list[dict[str, Any]], accumulation: int) -> dict[str, Any]:
    """The measured fields of a `LossProbe`."""
    import torch

    def collated(rows: list[dict[str, Any]]) -> Any:
        ids, labels = ([row[key] for row in rows] for key in ("input_ids", "labels"))
        batch = as_inputs(model, ids, ["right_padding"])[0]
        return batch | {
            "labels": as_inputs(model, labels, ["right_padding"], IGNORE)[0]["input_ids"]
        }

    batches = [collated(rows[first::accumulation]) for first in range(accumulation)]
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
