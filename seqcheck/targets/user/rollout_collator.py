"""Calls a user's collator of RL rollouts, and reads its batch in any of the usual layouts."""

import inspect
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.observation import Crash, Observation, Snapshot
from seqcheck.core.options import PAD_TOKEN_ID, Options, like, option
from seqcheck.core.rollouts import Rollouts, Sample
from seqcheck.core.spec import Inputs, Observes, TargetSpec
from seqcheck.targets.collator_calls import pad_id
from seqcheck.targets.driver import Job, catching_crash
from seqcheck.targets.rollout_matching import completion_name, matched, token_names
from seqcheck.targets.target import Target
from seqcheck.targets.user import outputs
from seqcheck.targets.user.collator import collate_function
from seqcheck.targets.user.parameters import collator_parameters, is_wrong_call, wrong_call
from seqcheck.trace.grid import Misaligned
from seqcheck.trace.rollout_batches import SPELLINGS, meaning_of, rows_of
from seqcheck.trace.rows import Row
from seqcheck.trace.source import assign_ids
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
    """Drives a user's collator of rollouts: a function, a class or a factory."""

    def __init__(self, target: Target, job: Job) -> None:
        self.target = target
        self.containers = ["list", "tensor"]
        """The types to try for a row's values. Once a call has worked, only that type is left."""
        self.parameters = collator_parameters(target, job.settings)
        ours = RolloutCollatorOptions.offered(
            pad_token_id="pad_token_id" in self.parameters or (0,),
            after_eos="eos_token_id" in self.parameters,
            tool_output=(False, True) if self._reads_a_tool_mask() else True,
        )
        if "pad_to_multiple_of" in self.parameters:
            ours += (self.parameters.size_option("pad_to_multiple_of"),)
        self.spec = TargetSpec(
            options=self.parameters.options(target, job.settings, ours, ["eos_token_id"]),
            observes=Observes.ROLLOUTS | Observes.ADVANTAGES,
            inputs=Inputs(kinds=("rollout",), longest_row=0, empty_rows=False),
        )

    def _reads_a_tool_mask(self) -> bool:
        """Return whether the source of the collator's module names a key for a tool mask."""
        try:
            source = inspect.getsource(inspect.getmodule(self.target.function))  # type: ignore[arg-type]
        except (OSError, TypeError):
            return False
        return bool(re.search(rf"""['"]{SPELLINGS["tool_mask"]}['"]""", source))

    def observe(self, case: Case, rank: int = 0) -> Observation:
        values = self.parameters.understood(self.spec.values(case))
        pad = pad_id(values, EOS)
        masks = any(value is True and "truncat" in name for name, value in values.items())
        seen = Observation(policy=self.target.policy.declaring(case.declared))
        samples, rows = _rollouts(case, RolloutCollatorOptions.of(values), pad, masks)
        arguments = self.parameters.pick(values | {"pad_token_id": pad, "eos_token_id": EOS})
        batch = self._collated(seen, arguments, rows)
        if seen.crash:
            return seen
        try:
            found = rows_of(Snapshot.of(outputs.members(batch)), pad, seen.policy)
            scored = matched(found, samples)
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

    def _collated(self, seen: Observation, arguments: dict[str, Any], rows: list[Row]) -> Any:
        """Return the collator's batch, or None after noting its crash in `seen`."""
        with catching_crash(seen, building=True):
            collate = collate_function(self.target, self.parameters, arguments)
        if seen.crash:
            return None
        for container in self.containers:
            seen.crash = None
            with catching_crash(seen):
                batch = collate([_aliased(row, container) for row in rows])
                self.containers = [container]
                return batch
            crash: Any = seen.crash
            if len(self.containers) == 1 or not (is_wrong_call(crash) or crash.missing_key):
                return None
        advice = (
            f"Its rows have {', '.join(rows[0])}, under their usual names, as lists or tensors."
        )
        raise wrong_call(self.parameters.call(arguments, rows), crash, advice)


def _aliased(row: Row, container: str) -> AliasedRow:
    if container == "tensor":
        import torch

        row = {key: torch.tensor(value) for key, value in row.items()}
    return AliasedRow(row)


def _rollouts(
    case: Case, options: RolloutCollatorOptions, pad: int, masks_truncated: bool
) -> tuple[list[Sample], list[Row]]:
    """Return the case's samples, and the rows that hold them.

    No two numbers in the rows are equal, so a value that is out of place shows.
    """
    samples = []
    rows = []
    for index, example in enumerate(assign_ids(case, (pad,))):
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
        row |= values
        if options.tool_output:
            row["tool_mask"] = [*map(int, sampled), *[1] * len(more)]
        rows.append(row)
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
