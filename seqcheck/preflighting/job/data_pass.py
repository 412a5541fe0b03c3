"""Runs a job's data through its trainer, and names the record if the trainer stops at one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from seqcheck.core.case import Value
from seqcheck.core.chat import Endings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.guarding import trainer as trainers
from seqcheck.guarding.architecture import RULE, boundaries_in, isolation
from seqcheck.preflighting.data import data_results
from seqcheck.preflighting.data.conversations import Conversations
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.data.preparation import Prepared, as_prepared, prepare, processes
from seqcheck.preflighting.job.plan import Plan
from seqcheck.rules.violation import of_crash, on_users_text
from seqcheck.targets.driver import versions
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.trace.chats import after_an_answer, endings_of, stop_ids
from seqcheck.trace.untraced import Context
from seqcheck.trace.vocabulary import EOS


@dataclass(frozen=True)
class DataOutcome:
    results: list[Result]
    scan: DatasetScan | None = None
    """None if the trainer could not be built."""
    wordless: Sequence[int] = ()
    """The records, counted from 0, in which every answer is empty."""


def run(
    plan: Plan,
    *,
    changes: Mapping[str, Value] | None = None,
    records: Sequence[int] | None = None,
    show: Collection[int] = (),
) -> DataOutcome:
    """Judge the job's data, with `changes` to its config and narrowed to `records`.

    The scan keeps the batches whose indices are in `show`.
    """
    base = blank(plan)
    prepared = _prepared(plan, changes or {}, records, base)
    if isinstance(prepared, Result):
        return DataOutcome([prepared])
    trainer = prepared.trainer
    tokenizer = trainers.tokenizer_of(trainer)
    context = Context(
        policy=trainers.policy_of(trainer),
        sharded=False,
        pad_token_id=getattr(tokenizer, "pad_token_id", None),
        attention=plan.attention,
    )
    endings = _endings(plan, trainer, tokenizer)
    ends = sorted(endings.turn) if endings else []
    scan = DatasetScan(prepared, context, plan.model_config, ends, plan.progress).take(show)
    chats = None
    if endings and plan.data and not plan.data.form.tokenised and prepared.uncut is not None:
        if tokenizer.is_fast:
            chats = Conversations(scan, endings, plan.kind).judged()
        else:
            plan.unchecked.append("the chat template, since the tokenizer gives no offsets")
    if chats and chats.unread and records is None:
        plan.unchecked.append(
            f"the template on each record: {chats.read:,} were read, and the other "
            f"{chats.unread:,} are judged as those of their shape are"
        )
    results = data_results.results(scan, chats, base)
    if plan.runs:
        results = _with_isolation(results, plan, scan)
    return DataOutcome(results, scan, chats.wordless if chats else ())


def blank(plan: Plan) -> Result:
    libraries = versions(*TRL_LIBRARIES)
    return Result(
        target="data", rule="no-crash", status="passed", layout=plan.layout, versions=libraries
    )


def _endings(plan: Plan, trainer: Any, tokenizer: Any) -> Endings | None:
    """Return the tokens that end a turn, and those at which the model stops generating."""
    if tokenizer is None:
        return None
    stops = plan.stops | stop_ids(tokenizer)
    # TRL makes the head trainable when a template that it clones brings new tokens.
    has_grown = plan.vocabulary and len(tokenizer) > plan.vocabulary
    template = getattr(trainer, "chat_template", None)
    if plan.data and plan.data.form.chat and not after_an_answer(tokenizer, template):
        plan.unchecked.append(
            "the template's own end token: it refuses a plain exchange, or writes nothing after one"
        )
    return replace(
        endings_of(tokenizer, stops, template),
        added=stop_ids(getattr(trainer.model, "generation_config", None)) - {EOS},
        learnable=None if has_grown else plan.learnable,
    )


def _prepared(
    plan: Plan, changes: Mapping[str, Value], records: Sequence[int] | None, base: Result
) -> Prepared | Result:
    """Let the trainer prepare the data. If it crashes, bisect for a record that it stops at."""
    if plan.data is None or plan.build is None:
        return as_prepared(plan.trainer)
    build = plan.build
    dataset = plan.data.dataset
    if records is not None:
        dataset = dataset.select(records)
    # A user's own formatting function may not survive being sent to another process.
    most = plan.trainer and (plan.trainer.args.dataset_num_proc or 1)

    def attempt(first: int, stop: int) -> Prepared | Crash:
        try:
            whole = stop - first == len(dataset)
            part = dataset if whole else dataset.select(range(first, stop))
            return prepare(build, part, {**changes, "dataset_num_proc": processes(len(part), most)})
        except CannotCheck:
            raise
        except Exception as error:
            return Crash.of(error)

    total = len(dataset)
    if isinstance(crash := attempt(0, total), Prepared):
        return crash
    said = of_crash(on_users_text(crash)).message
    message = f"The trainer stops as it is built. {said}"
    failed = replace(base, status="failed", cause=crash.cause, message=message, cases=total)
    spread = sorted({(total - 1) * quarter // 4 for quarter in range(5)})
    if records is not None or all(isinstance(attempt(at, at + 1), Crash) for at in spread):
        return failed
    first, stop = 0, total
    while stop - first > 1:
        middle = (first + stop) // 2
        if isinstance(attempt(first, middle), Crash):
            stop = middle
        else:
            first = middle
    if isinstance(attempt(first, stop), Prepared):
        return failed  # The crash needs several records together.
    text = f"the trainer stops at record {first + 1:,}, and there may be more like it.\n"
    return data_results.about(failed, [first], total, text + said)


def _with_isolation(results: list[Result], plan: Plan, scan: DatasetScan) -> list[Result]:
    """If the packed batches mark their documents soundly, give the verdict on a tiny copy
    instead.
    """
    sound = next((r for r in results if (r.rule, r.status) == (RULE, "passed")), None)
    # A mask of segment numbers is for a model that was patched to read it.
    if sound is None or plan.model_config is None or "attention_mask" in scan.boundaries:
        return results
    plan.progress("packing documents for a tiny copy of the model", 0, 0)
    found = isolation(plan.model_config, plan.attention, boundaries_in(scan.boundaries))
    args = scan.trainer.args
    packs = [name for name in ("packing", "padding_free") if getattr(args, name, False)]
    verdict = replace(
        sound,
        status=found.status,
        cause=found.cause,
        message=found.message,
        trigger=dict.fromkeys(packs, True) if found.is_finding else {},
    )
    return [verdict if result is sound else result for result in results]
