"""The part of a recipe that the trainers on rollouts share. `seqcheck script` pastes it."""

import tempfile
from collections.abc import Callable
from typing import Any

from seqcheck.exact.gathering import from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.engines import launch_rank
from seqcheck.targets.trainer.recipe import silence
from seqcheck.targets.trl.sampling import TOOL_TEMPLATE, ScriptedGeneration
from seqcheck.tiny.models import (
    VOCABULARY,
    backbone_of,
    save_on_this_rank,
    tiny_model,
    tiny_tokenizer,
)

Build = Callable[[Any, ScriptedGeneration, dict[str, Any], dict[str, Any]], Any]
"""Makes a trainer from a model, the script, its other arguments by name, and its config's."""


def run_on_rollouts(
    record: Record,
    build: Build,
    *,
    rows: list[dict[str, Any]],
    arguments: dict[str, Any],
    lengths: dict[int, int],
    limit: int,
    first_sampled: int,
    pad_token_id: int,
    calls_tools: bool = False,
    evaluates_first: bool = False,
    launch: dict[str, Any] | None = None,
) -> None:
    """Train for an epoch. It records the `trainer`, and then `ranks`: for each rank, the script's
    `samples`, and the `passes` that had a gradient, each with that at its last hidden states."""
    import datasets
    import torch.distributed as dist

    if launch:
        launch_rank(**launch)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if launch else (0, 1)
    model = tiny_model()
    tokenizer = tiny_tokenizer(pad_token_id=pad_token_id, padding_side="left")
    script = ScriptedGeneration(
        lengths, iter(range(first_sampled + rank, VOCABULARY, ranks)), calls_tools
    )
    script.pad_token_id, script.limit = pad_token_id, limit
    if calls_tools:
        tokenizer.chat_template, tokenizer.response_schema = TOOL_TEMPLATE, {"type": "object"}
    with tempfile.TemporaryDirectory() as folder:
        if arguments.get("beta"):  # TRL loads its reference model from the policy's path.
            save_on_this_rank(model, folder)
            model.config._name_or_path = folder
        given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer}
        record("building", None)
        trainer = build(model, script, given, arguments | {"output_dir": folder})
        record("built", None)
        record("trainer", trainer)
        silence(trainer)
        model.generate = script.generate
        if evaluates_first:
            trainer.evaluate(given["train_dataset"].take(1))
            script.forget()
        passes = watch_gradients(trainer, model)
        trainer.train()
    own = {"samples": script.samples, "passes": passes, "rewarded": script.rewarded}
    record("ranks", from_every_rank(own))


def watch_gradients(trainer: Any, model: Any) -> list[dict[str, Any]]:
    passes: list[dict[str, Any]] = []

    def after_backbone(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        if not (hidden := output[0]).requires_grad:
            return
        tokens, mask = args[0] if args else kwargs["input_ids"], kwargs.get("attention_mask")
        seen = {
            "step": trainer.state.global_step,
            "tokens": tokens.cpu().clone(),
            "mask": tokens.new_ones(tokens.shape).cpu() if mask is None else mask.cpu().clone(),
            "hidden": hidden.detach().cpu(),
        }
        hidden.register_hook(lambda gradient: passes.append(seen | {"gradient": gradient.cpu()}))

    backbone_of(model).register_forward_hook(after_backbone, with_kwargs=True)
    return passes
