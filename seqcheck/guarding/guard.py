"""`guard`: the batch rules on a running job, as a hook before the model's forward call."""

import inspect
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.explain import explain
from seqcheck.core.policy import Policy
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.guarding import trainer as trainers
from seqcheck.guarding.batch import check_batch, result_of
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules


def guard(
    trainer: Any,
    *,
    first: int = 16,
    every: int = 100,
    on_failure: Literal["warn", "raise"] = "warn",
    policy: Policy | None = None,
    sharded: bool | None = None,
    loader: Any = None,
) -> "Guard":
    """Watch a `Trainer`, or the model of a plain loop, while it trains.

    The `first` forward calls that compute gradients are checked, and then one in `every`. Each
    kind of finding is warned of once; with `on_failure="raise"` a failure is an AssertionError.
    A trainer supplies its own `policy`, `sharded` and `loader`, unless they are given.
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
    known: dict[str, Any] = {"policy": policy, "sharded": sharded}
    if not plain:
        layout = trainers.layout_of(trainer)
        known = {
            "policy": policy or trainers.policy_of(trainer),
            "sharded": (layout.cp * layout.sp > 1 or None) if sharded is None else sharded,
            "pad_token_id": getattr(trainers.tokenizer_of(trainer), "pad_token_id", None),
        }
    guarded = Guard(model, first, every, on_failure == "raise", known)
    guarded._check_loader(loader)
    if not plain:
        trainer.add_callback(_callback(guarded))
    return guarded


class Guard:
    """What `guard` returns. As a context manager, it removes itself at the end."""

    def __init__(
        self, model: Any, first: int, every: int, raises: bool, known: dict[str, Any]
    ) -> None:
        self._first, self._every, self._raises, self._known = first, every, raises, known
        self._calls = 0
        self._results: dict[tuple[str, str], Result] = {}
        self._hook = model.register_forward_pre_hook(self._before_forward, with_kwargs=True)

    @property
    def report(self) -> Report:
        """All that this rank has seen so far. `cases` counts the batches behind each result."""
        broken = {result.rule for result in self._results.values() if result.is_finding}
        results = self._results.values()
        return Report(
            results=tuple(r for r in results if r.status != "passed" or r.rule not in broken)
        )

    def remove(self) -> None:
        self._hook.remove()

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # Evaluation, generation and a reference policy train nothing.
        if not torch.is_grad_enabled():
            return
        self._calls += 1
        if self._calls > self._first and self._calls % self._every:
            return
        try:
            results = check_batch(_named(model, args) | kwargs, model=model, **self._known).results
        except Exception as error:
            # Whatever is wrong with the guard, the job must go on.
            why = str(error) if isinstance(error, CannotCheck) else type(error).__name__
            message = f"The guard cannot read the model's arguments. {why}"
            results = (Result(target="", rule="fields-aligned", status="error", message=message),)
        for result in results:
            self._note(result, f"forward call {self._calls}")

    def _check_loader(self, loader: Any) -> None:
        for rule, found in judge([trainers.samplers_of(loader)], all_rules()).items():
            for violation in found:
                self._note(result_of(rule, violation), "the loader")

    def _note(self, result: Result, where: str) -> None:
        key = (result.rule, result.cause or result.status)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = f" on rank {torch.distributed.get_rank()}" if distributed else ""
        result = replace(result, target=where + rank if result.status != "passed" else "batch")
        earlier = self._results.get(key)
        self._results[key] = replace(earlier, cases=earlier.cases + 1) if earlier else result
        if self._raises and result.status == "failed":
            raise AssertionError("\n" + explain(result))
        if not earlier and result.status != "passed":
            warnings.warn(f"seqcheck: {explain(result)}", stacklevel=2)


def _named(model: Any, args: tuple[Any, ...]) -> dict[str, Any]:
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
            guarded._check_loader(train_dataloader)

        def on_train_end(self, *_: Any, **__: Any) -> None:
            if not guarded._calls:
                message = "seqcheck: the trainer never called its model, so nothing was guarded."
                warnings.warn(message, stacklevel=2)

    return SeqcheckGuard()
