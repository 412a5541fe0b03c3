"""Turns a violation's data into a call of a measure, and an assertion on what it returns."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqcheck.core.case import Case
from seqcheck.core.errors import Unsupported
from seqcheck.core.options import ONE_MICRO_BATCH, REUSED
from seqcheck.core.step import Absent
from seqcheck.rules.violation import Bound, Violation
from seqcheck.scripts import measures
from seqcheck.scripts.measures import batches
from seqcheck.scripts.pasting import Definition, Name, top_level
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
    """The arguments that a measure may ask for, beyond the fields of the violation's place."""

    run: Run
    violation: Violation
    running: Callable[[Case], Any]
    """Returns the code that runs a case."""
    ranks = Code("ranks")

    @property
    def readers(self) -> list[int]:
        run = self.run
        return list(self.violation.place.ranks or loading_ranks(run.case.layout, run.observations))

    @property
    def batches(self) -> PastedCall:
        place = self.violation.place
        layout = self.run.case.layout
        if layout.pp > 1 and place.stage == "model_input" and place.batch is None:
            ends = [(rank, layout.group(rank, "pp")[-1]) for rank in self.readers]
            return call(batches.across_pipelines, self.ranks, ends)
        index = {} if place.batch is None else {"index": place.batch}
        return call(batches.batches_of, self.ranks, place.stage, of=self.readers, **index)

    @property
    def passes(self) -> Code:
        return Code(f"[ranks[rank].loader_passes for rank in {literal(self.readers)}]")

    @property
    def peers(self) -> list[Any]:
        """The two ranks that the violation names, or else each rank and its first TP peer."""
        layout = self.run.case.layout
        named = self.violation.place.ranks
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
    def groups(self) -> list[list[int]]:
        layout = self.run.case.layout
        return [list(layout.group(first, "cp", "sp")) for first in layout.group(0, "dp")]

    @property
    def objective(self) -> str:
        return "dpo" if self.run.case.kind == "preference" else self.run.policy.loss

    @property
    def documents(self) -> list[tuple[list[int], list[int]]]:
        found = {}
        for batch in self.run.final.batches:
            targets = batch.expected if batch.fields.predicts is None else batch.predicts
            for cells in batch.documents():
                if (last := batch.tokens[cells].max()) >= FIRST_TRACED:
                    found[last] = batch.tokens[cells].tolist(), targets[cells].tolist()
        return list(found.values())

    @property
    def token_is_shared(self) -> bool:
        """True if the id does not identify a cell: padding, a special token or a pair's prompt."""
        token = self.violation.place.token
        source = self.run.source
        return bool(np.count_nonzero(source.tokens == token) != 1 or token == self.pad)


def assertion(facts: Facts) -> tuple[PastedCall, str]:
    """Return the call that gives `found`, and the statement that asserts what it should be."""
    violation = facts.violation
    place = facts.violation.place
    by_recipe = any(not isinstance(step.whole_gradient, Absent) for step in facts.run.steps)
    measure, parameters = measure_of(violation.quantity, "megatron" if by_recipe else "steps")
    expected = violation.expected
    quantifier = "all"
    if parameters[0] == "ids":  # The measure reads a whole grid, and the token picks the cell.
        cell = {}
        if facts.token_is_shared and place.row is not None:
            cell = {"cell": (place.row, place.column)}
        elif facts.token_is_shared:
            expected, quantifier = (None, "all") if expected == IGNORE else (expected, "any")
        found = call(batches.at_token, measure, facts.batches, token=place.token, **cell)
    else:
        given = {n: getattr(facts if hasattr(Facts, n) else place, n) for n in parameters}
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


def measure_of(quantity: str, of_steps: str = "steps") -> tuple[Name, list[str]]:
    """Return a quantity's measure and its parameters, from source: importing it may need torch."""
    name = quantity.replace(" ", "_")
    for module in (f"{measures.__name__}.{part}" for part in ("batches", "loaders", of_steps)):
        if isinstance(definition := top_level(module).get(name), Definition):
            nodes = ast.walk(ast.parse(definition.text))
            signature = next(node for node in nodes if isinstance(node, ast.arguments))
            return Name(module, name), [parameter.arg for parameter in signature.args]
    raise Unsupported("Its rule does not say what to measure. `seqcheck replay` shows it.")
