"""Calls a user's collator of RL rollouts, and reads its batch in any of the usual layouts."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from seqcheck.core.case import Case, Value
from seqcheck.core.observation import Crash, Encoding, Observation, Snapshot
from seqcheck.core.options import PAD_TOKEN_ID, Options, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.targets.collator_calls import pad_id
from seqcheck.targets.driver import Job, catching_crash
from seqcheck.targets.rollout_matching import completion_name, matched, token_names
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs
from seqcheck.targets.user.parameters import (
    OF_COLLATORS,
    Parameters,
    arguments,
    is_wrong_call,
    wrong_call,
)
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.rollout_batches import SPELLINGS, meaning_of, rows_of
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, FIRST_TRACED


class AliasedRow(dict[str, Any]):
    """A row that also answers to the other usual names of its keys."""

    def __missing__(self, key: str) -> Any:
        if (name := meaning_of(key)) not in self.keys():
            raise KeyError(key)
        return self[name]

    def __contains__(self, key: object) -> bool:
        return meaning_of(key) in self.keys()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


@dataclass(frozen=True, kw_only=True)
class RolloutCollatorOptions(Options):
    pad_token_id: int | str = like(PAD_TOKEN_ID, neutral=False)
    ends_with_eos: bool = option(True, False)
    """If False, every other completion is truncated, and has no EOS."""
    after_eos: bool = option(False, True)
    """Tokens follow the EOS. Only a collator that is told the EOS id is given such rows."""
    tool_output: bool = option(False, open=True)
    """Rows have a `tool_mask`. It is varied if the collator's source names one."""


class RolloutCollator:
    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.container = ""
        """`list` or `tensor`, once a call has shown which the collator takes."""
        settings = {**target.options, **job.settings}
        whole = Parameters(target.function).recognising(OF_COLLATORS, settings)
        takes_rows = whole.first_takes_rows({*OF_COLLATORS, *settings})
        self.is_factory = inspect.isclass(target.function) or not takes_rows
        self.parameters = Parameters(target.function, 0 if self.is_factory else 1)
        self.parameters.recognising(OF_COLLATORS, settings)
        self.parameters.require({"pad_token_id", "eos_token_id", "pad_to_multiple_of", *settings})
        ours = RolloutCollatorOptions.offered(
            pad_token_id="pad_token_id" in self.parameters or (0,),
            after_eos="eos_token_id" in self.parameters,
            tool_output=(False, True) if self._reads_a_tool_mask() else True,
        )
        sizes = [o for o in self.parameters.known_options() if o.name == "pad_to_multiple_of"]
        self.spec = TargetSpec(
            options=self.parameters.options(target, [*ours, *sizes], ["eos_token_id"]),
            observes=Observes.ROLLOUTS | Observes.ADVANTAGES,
            inputs=Inputs(kinds=("rollout",), longest_row=0, empty_rows=False),
        )

    def _reads_a_tool_mask(self) -> bool:
        try:
            source = inspect.getsource(inspect.getmodule(self.target.function))  # type: ignore[arg-type]
        except (OSError, TypeError):
            return False
        return bool(re.search(rf"""['"]{SPELLINGS["tool_mask"]}['"]""", source))

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values = self.parameters.understood(self.spec.values(case))
        pad = pad_id(values, EOS)
        masks = any(value is True and "truncat" in name for name, value in values.items())
        seen = Observation(policy=Policy().declaring(case.declared))
        samples, rows = _rollouts(case, RolloutCollatorOptions.of(values), pad, masks)
        batch = self._collated(seen, values, pad, rows)
        if seen.crash:
            return seen
        try:
            scored = matched(
                rows_of(Snapshot.of(outputs.members(batch)), pad, seen.policy), samples
            )
        except Misaligned as problem:
            seen.crash = Crash(message=str(problem), cause="shape", rule="fields-aligned")
            return seen
        seen.rollouts = Rollouts(
            samples=tuple(samples),
            rows=tuple(scored),
            divisor=None,
            names=token_names([sample.prompt for sample in samples], samples, pad),
            has_advantages=False,
        )
        return seen

    def _collated(
        self, seen: Observation, values: Mapping[str, Value], pad: int, rows: list[dict[str, Any]]
    ) -> Any:
        filled = self.parameters.pick(
            arguments(values) | {"pad_token_id": pad, "eos_token_id": EOS}
        )
        collate: Any = partial(self.target.function, **filled)
        with catching_crash(seen, building=True):
            collate = collate() if self.is_factory else collate
        if seen.crash:
            return None
        for container in (self.container,) if self.container else ("list", "tensor"):
            with catching_crash(attempt := Observation()):
                batch = collate([AliasedRow(row) for row in _in(rows, container)])
            if (crash := attempt.crash) is None:
                self.container = container
                return batch
            if self.container or not (is_wrong_call(crash) or crash.missing_key):
                seen.crash = crash
                return None
        assert crash is not None
        advice = (
            f"Its rows have {', '.join(rows[0])}, under their usual names, as lists or tensors."
        )
        raise wrong_call(self.parameters.call(filled, rows), crash, advice)


def _in(rows: list[dict[str, Any]], container: str) -> list[dict[str, Any]]:
    if container == "list":
        return rows
    import torch

    return [{key: torch.tensor(value) for key, value in row.items()} for row in rows]


def _rollouts(
    case: Case, options: RolloutCollatorOptions, pad: int, masks_truncated: bool
) -> tuple[list[Sample], list[dict[str, Any]]]:
    """Return the case's samples, and the rows that hold them.

    No two numbers in the rows are equal, so a value that is out of place shows.
    """
    samples = []
    rows = []
    source = Source(case, Encoding(pad_ids=(pad,)), Policy())
    for index, example in enumerate(source.rows):
        prompt, words = (message.tokens.tolist() for message in example.messages[:2])
        ends = options.ends_with_eos or index % 2 == 1
        tokens = [*words, *([EOS] if ends else [])]
        has_tool = options.tool_output and len(words) > 2
        sampled = [not (has_tool and 0 < at < len(words) - 1) for at in range(len(tokens))]
        more = [FIRST_TRACED + case.size + 1] * (2 if options.after_eos and ends else 0)
        numbers = -(index + 1) - np.arange(1, len(tokens) + len(more) + 1) / 16
        values = {"old_log_probs": numbers.tolist(), "ref_log_probs": (numbers - 1 / 32).tolist()}
        advantage = (index + 1) / 4 * (-1) ** index
        row = {"prompt_ids": prompt, "completion_ids": tokens + more, "advantages": advantage}
        masks = {"tool_mask": [*map(int, sampled), *[1] * len(more)]} if options.tool_output else {}
        rows.append(row | values | masks)
        samples.append(
            Sample(
                name=completion_name(index, 1),
                prompt=tuple(prompt),
                tokens=tuple(tokens),
                sampled=tuple(sampled),
                advantage=advantage,
                is_masked=masks_truncated and not ends,
                uses=1,
                values={key: tuple(each[: len(tokens)]) for key, each in values.items()},
            )
        )
    return samples, rows
