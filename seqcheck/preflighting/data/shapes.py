"""Applies the rules on conversations to a few records of each shape.

Reading a conversation takes several renderings, where the trainer takes one. A template treats
records of one shape alike. If the few differ in what they break, every record of the shape is read.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from seqcheck.core.chat import Chat
from seqcheck.core.observation import Array
from seqcheck.rules.judge import Verdicts, judge
from seqcheck.rules.rule import Rule
from seqcheck.rules.tally import Tally

SAMPLE = 4
"""Records of each shape that are read: the first, the last, and some between."""


@dataclass(frozen=True)
class _Faults:
    """What one row was found to break. Rows with the same faults are equal."""

    causes: set[tuple[str, str]]
    is_wordless: bool
    verdicts: Verdicts = field(compare=False)


class ByShape:
    def __init__(self, rules: Sequence[Rule], records: int) -> None:
        self._rules = rules
        self._records = records
        self.tally = Tally()
        """A fault's violation is that of its first record."""
        self.wordless: list[int] = []
        """The records in which every answer that is trained on is empty."""
        self.read = 0
        self.unread = 0
        """The rows that were judged by others of their shape."""

    def judge(
        self, shapes: Iterable[Hashable], numbers: Array, chats_of: Callable[[int], list[Chat]]
    ) -> None:
        """`shapes` and `numbers` give each row's shape and its record. `chats_of` reads a row."""
        groups: dict[Hashable, array[int]] = defaultdict(lambda: array("i"))
        for row, shape in enumerate(shapes):
            groups[shape].append(row)
        for rows in groups.values():
            sample = sorted({rows[(len(rows) - 1) * at // (SAMPLE - 1)] for at in range(SAMPLE)})
            first, *others = (self._faults(chats_of(row)) for row in sample)
            if all(other == first for other in others):
                self._note(first, numbers[rows].tolist())
                self.unread += len(rows) - len(sample)
            else:
                self.read -= len(sample)
                for row in rows:
                    self._note(self._faults(chats_of(row)), [int(numbers[row])])

    @property
    def limit(self) -> str:
        """What was not checked, as a phrase."""
        return (
            f"the template on each record: {self.read:,} were read, and the other "
            f"{self.unread:,} are judged as those of their shape are"
        )

    def _faults(self, chats: list[Chat]) -> _Faults:
        verdicts = judge(chats, self._rules)
        for rule in verdicts:
            self.tally.cases[rule] = self._records
        self.read += 1
        causes = {(rule, each.cause) for rule in verdicts for each in verdicts[rule]}
        answers = {turn.is_empty for chat in chats for turn in chat.turns if turn.is_due}
        return _Faults(causes, answers == {True}, verdicts)

    def _note(self, faults: _Faults, records: list[int]) -> None:
        if faults.is_wordless:
            self.wordless += records
        for rule, violations in faults.verdicts.items():
            for violation in violations:
                fault = self.tally.note(rule, violation)
                fault.records.update(records)
                fault.violation = min(fault.violation, violation, key=lambda one: one.records)
