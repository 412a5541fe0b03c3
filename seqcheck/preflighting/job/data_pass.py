"""Runs a job's data through its trainer, and names the record if the trainer stops at one."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from seqcheck.core.chat import Endings
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Crash
from seqcheck.core.result import Result
from seqcheck.guarding.architecture import RULE, boundaries_in, isolation
from seqcheck.guarding.trainer import tokenizer_of
from seqcheck.preflighting.data import data_results
from seqcheck.preflighting.data.conversations import Conversations
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.preflighting.data.preparation import (
    Changes,
    Prepared,
    as_prepared,
    prepare,
    processes,
)
from seqcheck.preflighting.job.plan import Plan
from seqcheck.rules.violation import of_crash, on_users_text
from seqcheck.targets.driver import versions
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES
from seqcheck.trace.chats import after_an_answer, endings_of, stop_ids
from seqcheck.trace.vocabulary import EOS


def run(
    plan: Plan,
    *,
    changes: Changes | None = None,
    records: Sequence[int] | None = None,
    show: Collection[int] = (),
) -> tuple[list[Result], DatasetScan | None]:
    """Judge the job's data, with `changes` to its config and narrowed to `records`.

    The scan is None if the trainer cannot be built. It keeps the batches indexed by `show`.
    """
    inspection = plan.inspection
    base = blank(plan)
    prepared = _prepared(plan, changes or {}, records, base)
    if isinstance(prepared, Result):
        return [prepared], None
    trainer = prepared.trainer
    tokenizer = tokenizer_of(trainer)
    endings = _endings(plan, trainer, tokenizer)
    ends = sorted(endings.turn) if endings else []
    scan = DatasetScan(prepared, plan.attention, plan.model_config, ends, inspection.progress, show)
    if endings and plan.data and not plan.data.form.tokenised and prepared.uncut is not None:
        if tokenizer.is_fast:
            chats = Conversations(scan, endings, plan.kind)
            chats.judge_all()
            if chats.unread and records is None:
                inspection.not_checked(
                    f"the template on each record: {chats.read:,} were read, and the other "
                    f"{chats.unread:,} are judged as those of their shape are"
                )
        else:
            inspection.not_checked("the chat template, since the tokenizer gives no offsets")
    results = data_results.results(scan, base)
    if inspection.runs:
        results = _with_isolation(results, plan, scan)
    return results, scan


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
        plan.inspection.not_checked(
            "the template's own end token: it refuses a plain exchange, or writes nothing after one"
        )
    return replace(
        endings_of(tokenizer, stops, template),
        added=stop_ids(getattr(trainer.model, "generation_config", None)) - {EOS},
        learnable=None if has_grown else plan.learnable,
    )


def _prepared(
    plan: Plan, changes: Changes, records: Sequence[int] | None, base: Result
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
    first = 0
    stop = total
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
    """If the packed batches mark their documents soundly, take the verdict on a tiny copy."""
    sound = next((r for r in results if (r.rule, r.status) == (RULE, "passed")), None)
    # A mask of segment numbers is for a model that was patched to read it.
    if sound is None or plan.model_config is None or "attention_mask" in scan.boundaries:
        return results
    plan.inspection.progress("packing documents for a tiny copy of the model", 0, 0)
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
