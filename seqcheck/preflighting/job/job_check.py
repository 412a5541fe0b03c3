"""Checks that the job trains: the search of `seqcheck check`, with the job's own options."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import psutil

from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, Unsupported
from seqcheck.core.layout import Layout, width_multiple
from seqcheck.core.options import spell
from seqcheck.core.result import NOT_USED, Result, error_result
from seqcheck.core.spec import TargetSpec
from seqcheck.guarding.trainer import samples_completions, tokenizer_of
from seqcheck.preflighting.config.job_kinds import SAMPLING
from seqcheck.preflighting.job.plan import Plan
from seqcheck.processes.hardware import cores
from seqcheck.search.check import check_in
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets.driver import Job

MAX_LENGTH = 12
"""Generated rows are a few tokens long, so only a limit this small truncates and packs them."""
CASES_ON_ONE_RANK = 20
CASES_ON_RANKS = 8
MEMORY_FOR_A_RANK = 600 << 20
_AS_CONFIGURED = ("packing", "packing_strategy", "truncation_mode", "assistant_only_loss")
_OF_SAMPLING = ("loss_type", "mask_truncated_completions", "scale_rewards", "normalize_advantages")


def scaled(layout: Layout, most: int) -> Layout:
    """Halve the largest axis until the layout has at most so many ranks. No axis goes below 2."""
    while layout.world_size > most:
        axis, size = max(vars(layout).items(), key=lambda item: item[1])
        if size <= 2:
            break
        layout = replace(layout, **{axis: max(size // 2, 2)})
    return layout


def _settings_of(plan: Plan, trainer: Any, batches: int, layout: Layout) -> dict[str, Value]:
    """Return the job's options, scaled down to the tiny model's `layout`."""
    args = trainer.args
    tokenizer = tokenizer_of(trainer)
    accumulation = args.gradient_accumulation_steps
    pad = getattr(tokenizer, "pad_token_id", None)
    settings: dict[str, Value] = {
        "gradient_accumulation_steps": min(accumulation, 2),
        "pad_token_id": "eos" if pad is not None and pad == tokenizer.eos_token_id else 0,
    }
    if samples_completions(trainer):
        steps = None
        if args.steps_per_generation != accumulation:
            steps = 1 if args.steps_per_generation < accumulation else 4
        return (
            settings
            | _copied(args, _OF_SAMPLING)
            | {
                "format": _format(plan, trainer),
                "steps_per_generation": steps,
                "num_iterations": min(args.num_iterations, 2),
                "max_completion_length": 4,
            }
        )
    epochs = args.num_train_epochs
    if args.max_steps > 0:
        epochs = args.max_steps * accumulation * plan.layout.dp / max(batches, 1)
    # The data pass reports widths that cannot be sharded. Here they would hide other faults.
    own = getattr(trainer.data_collator, "pad_to_multiple_of", None)
    multiple = math.lcm(width_multiple(layout), own or 1)
    settings |= {
        "per_device_train_batch_size": min(args.per_device_train_batch_size, 2),
        "num_train_epochs": 2 if epochs > 1 else 1,
        "attn_implementation": plan.attention,
        "streaming": plan.streaming,
        "pad_to_multiple_of": multiple if multiple > 1 else None,
    }
    if not plan.kind:
        flat = "Flattening" in type(trainer.data_collator).__name__
        return settings | {
            "collator": "flattening" if flat else "seq2seq",
            "use_cache": bool(getattr(args, "use_cache", False)),
            "model_takes_loss_kwargs": bool(getattr(trainer, "model_accepts_loss_kwargs", True)),
        }
    settings |= _copied(args, _AS_CONFIGURED)
    if args.max_length:
        settings["max_length"] = min(args.max_length, MAX_LENGTH)
    start = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
    settings |= {"format": _format(plan, trainer), "add_bos_token": start}
    if plan.kind == "sft":
        settings["padding_free"] = bool(trainer.padding_free)
        settings["completion_only_loss"] = args.completion_only_loss
    return settings


def _copied(args: Any, names: Iterable[str]) -> dict[str, Value]:
    return {name: getattr(args, name) for name in names if hasattr(args, name)}


def _format(plan: Plan, trainer: Any) -> str:
    form = plan.data and plan.data.form
    if plan.kind != "sft":
        return "conversational" if form and form.chat else "text"
    if not (form and form.columns):
        return "labels"
    if form.tokenised:
        if "completion_mask" in form.columns and trainer.args.completion_only_loss:
            return "completion_mask"
        return "labels" if {"labels", "assistant_masks"} & set(form.columns) else "input_ids"
    if "prompt" in form.columns:
        return "conversational_prompt_completion" if form.chat else "prompt_completion"
    return "messages" if form.chat else "text"


class JobCheck:
    """Trains a tiny model of the job's architecture on CPU ranks, with generated rows."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self.session = session
        self.plan = plan
        self.not_checked = plan.inspection.not_checked
        self.target = GivenTarget(f"trl.{plan.kind}" if plan.kind else "transformers.trainer")
        fitting = psutil.virtual_memory().available // MEMORY_FOR_A_RANK
        self.layout = scaled(plan.layout, max(min(2 * cores(), 16, fitting), 4))
        self.at_load: dict[str, Value] = {
            "engine": plan.engine,
            "model_type": getattr(plan.model_config, "model_type", "llama"),
        }
        self._done: dict[str, list[Result]] = {}
        if plan.kind in SAMPLING:
            del self.at_load["model_type"]
            self.not_checked("your architecture: a tiny Llama ran")
        if self.layout != plan.layout:
            self.not_checked(f"the full layout, {plan.layout}: it was scaled down to {self.layout}")

    def run(self, trainer: Any, batches: int) -> list[Result]:
        """Train with the options of `trainer`, which makes `batches` batches of all the data."""
        wanted = _settings_of(self.plan, trainer, batches, self.layout)
        if (key := repr(wanted)) not in self._done:
            try:
                self._done[key] = self._search(wanted)
            except CannotCheck as error:
                message = f"The job could not be run on CPU ranks. {error}"
                self._done[key] = [error_result(self.target.name, message, layout=self.layout)]
        return self._done[key]

    def use_llama(self, why: str) -> None:
        self.not_checked(f"the {self.at_load['model_type']} architecture: a tiny Llama ran. {why}")
        self.at_load["model_type"] = "llama"

    @cached_property
    def _spec(self) -> TargetSpec:
        job = Job(target=self.target.name, layout=self.layout, settings=self.at_load)
        try:
            with self.session.runner(job) as runner:
                return runner.spec
        except Unsupported as error:
            if self.at_load.get("model_type", "llama") == "llama":
                raise
            self.use_llama(str(error))
            return self._spec

    def _search(self, wanted: Mapping[str, Value]) -> list[Result]:
        settings = {}
        for option in self._spec.options:
            value = {**wanted, **self.at_load}.get(option.name, option.default)
            if value != option.default and not option.accepts(value):
                instead = spell({option.name: option.default})
                self.not_checked(f"{spell({option.name: value})}: the job ran with {instead}")
                value = option.default
            settings[option.name] = value
        cases = CASES_ON_ONE_RANK if self.layout.world_size == 1 else CASES_ON_RANKS
        request = Request(settings=settings, layouts=[self.layout], max_examples=cases)
        results = check_in(self.session, self.target, request)
        swapped = settings.get("attn_implementation") != wanted.get("attn_implementation")
        return _for_this_job(results, other_attention=swapped)


def _for_this_job(results: list[Result], *, other_attention: bool) -> list[Result]:
    """Keep the results that bear on the job. Warnings are about generated rows, and are dropped."""
    trained = any(r.cases for r in results if r.rule == "fields-aligned")
    kept = []
    for result in results:
        # Every option is set here, so one that this job does not read is no fault.
        if (
            result.status == "warned"
            or result.rule == "has-supervision"
            or result.cause == NOT_USED
        ):
            continue
        if result.status == "skipped" and result.witness:
            if trained:
                continue
            # A search passes over what a library refuses. This job would stop there.
            result = replace(result, status="failed")
        if result.status == "failed" and result.rule == "documents-isolated" and other_attention:
            message = f"{result.message}\nThat is under sdpa. Your attention backend may not leak."
            result = replace(result, status="warned", message=message)
        kept.append(result)
    return kept
