"""Guesses which cases would hang as earlier ones did, since each hang costs a whole deadline."""

from seqcheck.core.case import Case

MOST_HANGS = 8
"""After this many, a search stops."""


def _traits(case: Case) -> set[object]:
    lengths = [row.length for row in case.examples]
    rows = sum(row.copies for row in case.examples)
    return {
        *case.options.items(),
        ("empty row", case.has_empty_rows),
        ("rows", rows),
        *(("rows from", 1 << bits) for bits in range(rows.bit_length())),
        *(("longest from", 1 << bits) for bits in range(max(lengths, default=0).bit_length())),
    }


class Hangs:
    def __init__(self) -> None:
        self.count = 0
        self._harmless: set[object] = set()
        self._suspects: list[set[object]] = []
        """For each kind of hang, the traits that all its cases have and no finished case has."""

    def note(self, case: Case, *, hung: bool) -> None:
        traits = _traits(case)
        if not hung:
            self._harmless |= traits
            return
        self.count += 1
        for suspects in self._suspects:
            if (suspects & traits) - self._harmless:
                suspects &= traits
                return
        self._suspects.append(traits)

    def likely(self, case: Case) -> bool:
        if self.count >= MOST_HANGS:
            return True
        left = filter(None, (suspects - self._harmless for suspects in self._suspects))
        return any(suspects <= _traits(case) for suspects in left)
