"""Turns a violation's data into a call of a measure, and an assertion on what it returns."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.errors import Unsupported
from seqcheck.core.options import ONE_MICRO_BATCH, REUSED
from seqcheck.core.step import Absent
from seqcheck.rules.violation import Bound, Violation
from seqcheck.scripts.measures import batches
from seqcheck.scripts.pasting import Name, top_level
from seqcheck.scripts.writing import Code, PastedCall, call, literal
from seqcheck.trace.run import Run
from seqcheck.trace.shards import loading_ranks
from seqcheck.trace.vocabulary import FIRST_TRACED, IGNORE

COMPARED = ("peer value", "repeatability", "length", "rerun order", "resumed order")
"""The quantities whose due value depends on the release. Their measures return it as well."""
_CONDITIONS = {
    "at most": "<= {}",
    "at least": ">= {}",
    "a multiple of": "% {} == 0",
    "not": "!= {}",
}


@dataclass(frozen=True)
class Facts:
    """The arguments that a measure may ask for, beyond the violation's own fields."""

    run: Run
    violation: Violation
    running: Callable[[Case], Any]
    """Returns the code that runs a case."""
    ranks = Code("ranks")

    @property
    def readers(self) -> list[int]:
        run = self.run
        return list(self.violation.ranks or loading_ranks(run.case.layout, run.observations))

    @property
    def batches(self) -> PastedCall:
        violation = self.violation
        layout = self.run.case.layout
        if layout.pp > 1 and violation.stage == "model_input" and violation.batch is None:
            ends = [(rank, layout.group(rank, "pp")[-1]) for rank in self.readers]
            return call(batches.across_pipelines, self.ranks, ends)
        index = {} if violation.batch is None else {"index": violation.batch}
        return call(batches.batches_of, self.ranks, violation.stage, of=self.readers, **index)

    @property
    def passes(self) -> Code:
        return Code(f"[ranks[rank].loader_passes for rank in {literal(self.readers)}]")

    @property
    def peers(self) -> list[Any]:
        """The two ranks that the violation names, or else each rank and its first TP peer."""
        layout = self.run.case.layout
        named = self.violation.ranks
        pairs = [(rank, layout.group(rank, "tp")[0]) for rank in range(layout.world_size)]
        return [named] if named else [pair for pair in pairs if pair[0] != pair[1]]

    @property
    def pad(self) -> int:
        return self.run.encoding.pad_ids[0]

    @property
    def unused(self) -> Any:
        """The code for a first call on the same token ids. Dropping the option would change ids."""
        return self.running(self.run.case.with_options({REUSED.name: False}))

    @property
    def accumulated(self) -> Any:
        """The code for the same step, in the micro-batches that the witness merges."""
        return self.running(self.run.case.without(ONE_MICRO_BATCH.name))

    @property
    def steps(self) -> Code | PastedCall:
        """The code that compares each step with its documents run alone."""
        run = self.run
        if any(not isinstance(step.whole_gradient, Absent) for step in run.steps):
            return Code("ranks[0].steps")  # Megatron's recipe has compared them.
        documents = {}
        for batch in run.final.batches:
            labels = batch.expected if batch.fields.predicts is None else batch.predicts
            for cells in batch.documents():
                if (last := batch.tokens[cells].max()) >= FIRST_TRACED:
                    documents[last] = batch.tokens[cells], labels[cells]
        layout = run.case.layout
        objective = "dpo" if run.case.kind == "preference" else run.policy.loss
        given = {
            "groups": [layout.group(first, "cp", "sp") for first in layout.group(0, "dp")],
            "documents": list(documents.values()),
            "objective": None if self.violation.quantity == "logit error" else objective,
        }
        return PastedCall(measure_of("compared steps")[0], (self.ranks,), given)

    @property
    def token_is_shared(self) -> bool:
        """True if the id does not identify a cell: padding, a special token or a pair's prompt."""
        token = self.violation.token
        return self.run.source.tokens.tolist().count(token) != 1 or token == self.pad


def assertion(facts: Facts) -> tuple[PastedCall, str]:
    """Return the call that gives `found`, and the statement that asserts what it should be."""
    violation = facts.violation
    measure, parameters = measure_of(violation.quantity)
    expected = violation.expected
    quantifier = "all"
    if parameters[0] == "ids":  # The measure reads a whole grid, and the token picks the cell.
        cell = {}
        if facts.token_is_shared and violation.row is not None:
            cell = {"cell": (violation.row, violation.column)}
        elif facts.token_is_shared and expected == IGNORE:
            expected = None
        elif facts.token_is_shared:
            quantifier = "any"
        found = call(batches.at_token, measure, facts.batches, token=violation.token, **cell)
    else:
        given = {n: getattr(facts if hasattr(Facts, n) else violation, n) for n in parameters}
        found = PastedCall(measure, (), given)
    if violation.quantity in COMPARED:
        failure = literal(f"The {violation.quantity} is {{value}}, and should be {{due}}.")
        return found, f"for value, due in found:\n    assert value == due, f{failure}"
    if expected is None:
        expected = Bound("not", violation.found)
    relation = expected.relation if isinstance(expected, Bound) else ""
    condition = _CONDITIONS.get(relation, "== {}").format("expected")
    should = f"should be {relation} {{expected}}".replace("  ", " ")
    failure = literal(f"The {violation.quantity} {should}. Found: {{found}}")
    return found, (
        f"expected = {literal(expected.value if relation else expected)}\n"
        f"assert {quantifier}(value {condition} for value in found), (\n    f{failure}\n)"
    )


def measure_of(quantity: str) -> tuple[Name, list[str]]:
    """Return a quantity's measure and its parameters, from source: importing it may need torch."""
    name = quantity.replace(" ", "_")
    for part in ("batches", "loaders", "steps"):
        module = f"seqcheck.scripts.measures.{part}"
        if bound := top_level(module).get(name):
            function: Any = ast.parse(bound.text).body[0]
            return Name(module, name), [parameter.arg for parameter in function.args.args]
    raise Unsupported("Its rule does not say what to measure. `seqcheck replay` shows it.")
