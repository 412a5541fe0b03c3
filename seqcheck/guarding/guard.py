"""`guard`: the batch rules on a running job, from its model's arguments and from its gradient."""

import inspect
import warnings
from dataclasses import replace
from typing import Any, Literal

import torch

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.explain import explain
from seqcheck.core.fields import TOKENS
from seqcheck.core.policy import Policy
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.guarding import architecture
from seqcheck.guarding import trainer as trainers
from seqcheck.guarding.batch import check_batch, result_of, text_config
from seqcheck.guarding.gradient import ON_TARGETS, GradientReader, unread
from seqcheck.observer.calls import ModelCalls
from seqcheck.observer.patches import is_compiling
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
    known: dict[str, Any] = {"policy": policy, "sharded": sharded}
    known["pad_token_id"] = getattr(_path_to_tokens(model)[-1], "padding_idx", None)
    if not plain:
        layout = trainers.layout_of(trainer)
        known = {
            "policy": policy or trainers.policy_of(trainer),
            "sharded": (layout.cp * layout.sp > 1 or None) if sharded is None else sharded,
            "pad_token_id": getattr(trainers.tokenizer_of(trainer), "pad_token_id", None),
        }
    known |= {} if pad_token_id is None else {"pad_token_id": pad_token_id}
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
        self._places: dict[tuple[str, str], set[str]] = {}
        self._model, path = model, _path_to_tokens(model)
        self._embedding = path[-1] if len(path) > 1 else None
        self._embedded = False
        """The latest call was one of the embedding alone."""
        self._is_causal = not hasattr(model, "score")
        """A reward model has no targets to read."""
        self._isolation: dict[tuple[str, ...], Result] = {}
        """The verdict on the architecture, for each set of boundaries that it has been given."""
        self._gradient = GradientReader(model, self._note, **known)
        self._watching = ModelCalls(path, self._on_call)

    @property
    def report(self) -> Report:
        """All that this rank has seen so far. `cases` counts the batches behind each result."""
        results = [*self._results.values(), *self._if_blind()]
        broken = {result.rule for result in results if result.is_finding}
        return Report(
            results=tuple(r for r in results if r.status != "passed" or r.rule not in broken)
        )

    def remove(self) -> None:
        for hook in self._watching.hooks:
            hook.remove()
        self._gradient.stop()
        for result in self._if_blind() if self._calls else ():
            self._note(result, "the model")

    def __enter__(self) -> "Guard":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _on_call(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._before_forward(module, args, kwargs, is_compiling())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_forward(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool
    ) -> None:
        # A loop may look its tokens up itself, and hand the model their embeddings.
        continues = self._embedded and kwargs.get("inputs_embeds") is not None
        self._embedded = module is self._embedding
        if continues:
            return
        self._calls += 1
        where, is_periodic = f"forward call {self._calls}", not self._calls % self._every
        if self._calls > self._first and not is_periodic:
            self._gradient.pause()
            # Two calls may share a backward pass, so the last checked one has had its own by now.
            if self._first and self._calls == self._first + 2:
                for result in self._if_blind():
                    self._note(result, "the model")
            return
        results = () if self._embedded else self._judge_arguments(module, args, kwargs)
        has_labels = any(result.rule in ON_TARGETS for result in results)
        # Labels say what should be trained. The gradient says what is, and costs more to read.
        if self._is_causal and (not has_labels or is_periodic or self._calls == 1):
            self._gradient.follow(module, where, compiled=compiled, is_needed=not has_labels)
        else:
            self._gradient.pause()
        for result in results:
            self._note(result, where)

    def _judge_arguments(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Result, ...]:
        try:
            arguments = _named(module, args) | kwargs
            if self._embedding is not None and not any(
                str(key).endswith(TOKENS.keys) for key in arguments
            ):
                return ()  # Its names are its own, as nanoGPT's are. The gradient will tell.
            results = check_batch(arguments, model=self._model, **self._known).results
            return tuple(self._on_tiny_copy(result, arguments) for result in results)
        except Exception as error:
            # Whatever is wrong with the guard, the job must go on.
            why = str(error) if isinstance(error, CannotCheck) else type(error).__name__
            message = f"The guard cannot read the model's arguments. {why}"
            return (Result(target="", rule="fields-aligned", status="error", message=message),)

    def _on_tiny_copy(self, result: Result, arguments: dict[str, Any]) -> Result:
        """A packed batch that is sound still needs an architecture that reads its boundaries."""
        if (result.rule, result.status) != (architecture.RULE, "passed"):
            return result
        mask = arguments.get("attention_mask")
        if mask is not None and torch.as_tensor(mask).max() > 1:
            return result  # Segment numbers are for a model that was patched to read them.
        given = architecture.boundaries_in(k for k, value in arguments.items() if value is not None)
        if given not in self._isolation:
            config = text_config(self._model)
            try:
                found = architecture.isolation(
                    config, config._attn_implementation, given, self._model
                )
            except Exception as error:
                found = architecture.untold(f"The check failed with {type(error).__name__}.")
            self._isolation[given] = found
        return self._isolation[given]

    def _if_blind(self) -> list[Result]:
        if not self._is_causal or any(rule in ON_TARGETS for rule, _ in self._results):
            return []
        return [unread(self._gradient.doubt if self._calls else "the model was never called")]

    def _check_loader(self, loader: Any) -> None:
        for rule, found in judge([trainers.samplers_of(loader)], all_rules()).items():
            for violation in found:
                self._note(result_of(rule, violation), "the loader")

    def _note(self, result: Result, where: str) -> None:
        key = (result.rule, result.cause or result.status)
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        rank = f" on rank {torch.distributed.get_rank()}" if distributed else ""
        result = replace(result, target=where + rank if result.status != "passed" else "batch")
        earlier, places = self._results.get(key), self._places.setdefault(key, set())
        places.add(where)  # A call's labels and its gradient are one case.
        self._results[key] = replace(earlier or result, cases=len(places) if result.cases else 0)
        if self._raises and result.status == "failed":
            raise AssertionError("\n" + explain(result))
        # A job that is sound on its GPU kernels should not be told at each start that a CPU is not.
        if not earlier and result.status != "passed" and result.cause != architecture.NEEDS_KERNELS:
            warnings.warn(f"seqcheck: {explain(result)}", stacklevel=2)


def _path_to_tokens(model: Any) -> list[Any]:
    """The model, its token embedding and the modules between them. A loop may call any of them."""
    tables = {m: name for name, m in model.named_modules() if hasattr(m, "num_embeddings")}
    parts = tables[max(tables, key=lambda m: m.num_embeddings)].split(".") if tables else []
    return [*dict.fromkeys(model.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1))]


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
            guarded._gradient.stop()
            if not guarded._calls:
                message = "seqcheck: the trainer never called its model, so nothing was guarded."
                warnings.warn(message, stacklevel=2)

    return SeqcheckGuard()
