"""Applies the batch rules to a running job: to its model's arguments, and to its gradient."""

import atexit
import inspect
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.policy import Policy
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.guarding.check_batch import BLANK, context_of, evidence_of, has_tokens, text_config
from seqcheck.guarding.findings import ON_TARGETS, Findings, batch_rules, gaps_in
from seqcheck.guarding.gradient import NO_GRADIENT, GradientReader
from seqcheck.guarding.hooks import Hooks
from seqcheck.guarding.tiny_copy import RULE, boundaries_in, isolation, untold
from seqcheck.guarding.trainer import layout_of, policy_of, samplers_of, tokenizer_of
from seqcheck.observer.model_calls import ModelCalls
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import results_of
from seqcheck.trace.untraced import Context, UntracedBatch


def guard(
    trainer: Any,
    *,
    first: int = 16,
    every: int = 100,
    on_failure: Literal["warn", "raise"] = "warn",
    policy: Policy | None = None,
    sharded: bool | None = None,
    loader: Any = None,
    pad_token_id: int | None = None,
) -> "Guard":
    """Watch a `Trainer`, or the model of a plain loop, while it trains.

    The `first` forward calls that compute gradients are checked, and then one in `every`. Each
    kind of finding is warned of once; with `on_failure="raise"` a failure is an AssertionError.
    A trainer supplies its own `policy`, `sharded`, `loader` and pad id, unless they are given.
    """
    if on_failure not in ("warn", "raise"):
        raise unknown("on_failure", on_failure, ("warn", "raise"))
    if first < 0 or every < 1:
        raise CannotCheck(f"first starts at 0 and every at 1, not {first} and {every}.")
    plain = isinstance(trainer, torch.nn.Module)
    if not plain and not hasattr(trainer, "add_callback"):
        raise CannotCheck(
            f"guard takes a Trainer or a torch.nn.Module, not a {type(trainer).__name__}."
        )
    model = trainer if plain else trainer.model
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        raise CannotCheck("guard knows causal language models, and this is an encoder-decoder.")
    if plain:
        own_pad = getattr(_path_to_tokens(model)[-1], "padding_idx", None)
    else:
        own_pad = getattr(tokenizer_of(trainer), "pad_token_id", None)
        policy = policy or policy_of(trainer)
        layout = layout_of(trainer)
        if sharded is None and layout.cp * layout.sp > 1:
            sharded = True
    context = context_of(policy, sharded, own_pad if pad_token_id is None else pad_token_id)
    guarded = Guard(model, first, every, on_failure == "raise", context)
    guarded._check_loader(loader)
    if not plain:
        trainer.add_callback(_callback(guarded))
    return guarded


class Guard:
    """What `guard` returns. As a context manager, it removes itself at the end."""

    def __init__(self, model: Any, first: int, every: int, raises: bool, context: Context) -> None:
        self._model = model
        self._first = first
        self._every = every
        self._context = context
        self._calls = 0
        path = _path_to_tokens(model)
        self._embedding = path[-1] if len(path) > 1 else None
        self._embedded: Any = None
        """The token ids, if the latest call was one of the embedding alone."""
        self._is_causal = not hasattr(model, "score")
        """A reward model has no labels to read."""
        self._isolation: dict[tuple[str, ...], Result] = {}
        """The verdict on the architecture, for each set of boundaries that it has been given."""
        self._findings = Findings(raises)
        self._hooks = Hooks(self._findings.note_error)
        self._gradient = GradientReader(model, self._findings, context)
        self._watching = ModelCalls(path, self._on_call, hook=self._hook)
        # Neither of these keeps the model alive.
        on_step = partial(_settle_if_trained, self._findings, weakref.ref(model))
        self._until_called = register_optimizer_step_post_hook(self._hooks.eager(on_step))
        atexit.register(self._findings.settle)

    @property
    def report(self) -> Report:
        """All that this rank has seen so far. `cases` counts the batches behind each result."""
        return self._findings.report

    def remove(self) -> None:
        for hook in (*self._watching.hooks, self._until_called):
            hook.remove()
        atexit.unregister(self._findings.settle)
        self._finish()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _finish(self) -> None:
        self._gradient.stop()
        self._findings.settle()

    def _hook(self, module: Any, enter: Callable[..., None], leave: Any) -> list[Any]:
        return [self._hooks.around(enter, leave)(module)]

    def _is_checked(self) -> bool:
        return self._calls <= self._first or not self._calls % self._every

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # A loop may look its tokens up itself, and hand the model their embeddings.
        ids = self._embedded
        self._embedded = args[0] if module is self._embedding and args else None
        if ids is not None and (embeddings := kwargs.get("inputs_embeds")) is not None:
            if self._is_checked():
                tokens = {"input_ids": ids} if ids.shape == embeddings.shape[:-1] else {}
                self._judge_arguments(kwargs | tokens)
            return
        self._calls += 1
        if self._calls == 1:
            self._until_called.remove()
            self._findings.awaited = batch_rules(), "no call was due to be checked"
        # Two calls may share a backward pass, so the last checked one has had its own by now.
        if self._calls == (self._first or self._every) + 2:
            self._findings.settle()
        if not self._is_checked():
            self._gradient.pause()
            return
        self._findings.awaited = (ON_TARGETS if self._is_causal else ()), NO_GRADIENT
        has_labels = self._judge_arguments(_named(module, args) | kwargs, module)
        # Labels say what should be trained. The gradient says what is, and costs more to read.
        is_due = not has_labels or self._calls == 1 or not self._calls % self._every
        if self._is_causal and is_due:
            compiled = self._hooks.before_compiled_code
            where = f"forward call {self._calls}"
            self._gradient.follow(module, where, compiled=compiled, is_needed=not has_labels)
        else:
            self._gradient.pause()

    def _judge_arguments(self, arguments: dict[str, Any], module: Any = None) -> bool:
        """Note the verdicts on a call's arguments, and return whether those hold labels."""
        if self._embedding is not None and not has_tokens(arguments):
            if module is not self._embedding:  # Its names are its own, as nanoGPT's are.
                rules = [rule for rule in batch_rules() if rule not in ON_TARGETS]
                why = "no argument of the model is named input_ids or tokens"
                self._findings.note_gaps(rules, why)
            return False
        where = f"forward call {self._calls}"
        try:
            evidence = evidence_of(arguments, self._model, self._context)
        except Exception as error:
            why = str(error) if isinstance(error, CannotCheck) else type(error).__name__
            message = f"The guard cannot read the model's arguments. {why}"
            unread = replace(BLANK, rule="fields-aligned", status="error", message=message)
            self._findings.note(unread, where)
            return False
        results = results_of(evidence, all_rules(), BLANK)
        for result in results:
            self._findings.note(self._on_tiny_copy(result, arguments), where)
        for batch in evidence:
            if isinstance(batch, UntracedBatch):
                for gap in gaps_in(batch):
                    self._findings.note_gaps(*gap)
        if getattr(arguments.get("attention_mask"), "ndim", 2) > 2:
            self._findings.note_gaps([RULE], "it does not read a dense mask")
        return any(result.rule in ON_TARGETS for result in results)

    def _on_tiny_copy(self, result: Result, arguments: dict[str, Any]) -> Result:
        """If a packed batch is sound, return the verdict on whether the architecture obeys it."""
        if (result.rule, result.status) != (RULE, "passed"):
            return result
        mask = arguments.get("attention_mask")
        if mask is not None and torch.as_tensor(mask).max() > 1:
            return result  # Segment numbers are for a model that was patched to read them.
        given = boundaries_in([key for key, value in arguments.items() if value is not None])
        if given not in self._isolation:
            config = text_config(self._model)
            try:
                found = isolation(config, config._attn_implementation, given, self._model)
            except Exception as error:
                found = untold(f"The check failed with {type(error).__name__}.")
            self._isolation[given] = found
        return self._isolation[given]

    def _check_loader(self, loader: Any) -> None:
        for result in results_of([samplers_of(loader)], all_rules(), BLANK):
            if result.is_finding:
                self._findings.note(result, "the loader")


def _settle_if_trained(
    findings: Findings, reference: weakref.ref[Any], optimizer: Any, *_: Any
) -> None:
    """Warn that the guard is blind if an optimizer updates the model before any call was seen."""
    if (model := reference()) is not None:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if any(id(weight) in stepped and weight.grad is not None for weight in model.parameters()):
            findings.settle()


def _path_to_tokens(model: Any) -> list[Any]:
    """Return the model, its token embedding and the modules between. A loop may call any."""
    tables = {m: name for name, m in model.named_modules() if hasattr(m, "num_embeddings")}
    parts = tables[max(tables, key=lambda m: m.num_embeddings)].split(".") if tables else []
    return [*dict.fromkeys(model.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1))]


def _named(model: Any, args: tuple[Any, ...]) -> dict[str, Any]:
    """Return a call's positional arguments by name."""
    if not args:
        return {}
    if hasattr(args[0], "keys"):
        return dict(args[0])
    # A wrapper, such as DDP or a compiled module, takes *args and passes them on.
    while isinstance(getattr(model, "module", None), torch.nn.Module):
        model = model.module
    parameters = inspect.signature(getattr(model, "_orig_mod", model).forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return dict(zip(names or ["input_ids"], args, strict=False))


def _callback(guarded: Guard) -> Any:
    from transformers import TrainerCallback

    class SeqcheckGuard(TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, train_dataloader: Any = None, **__: Any) -> None:
            guarded._hooks.eager(guarded._check_loader)(train_dataloader)

        def on_train_end(self, *_: Any, **__: Any) -> None:
            guarded._hooks.eager(guarded._finish)()

    return SeqcheckGuard()
