"""Finds which record of one run is which of another."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import NamedTuple

from seqcheck.core.result import group_by
from seqcheck.core.trained import UNNAMED, TrainedRecord

_RARE = 6


class Pairing(NamedTuple):
    pairs: list[tuple[TrainedRecord, TrainedRecord]]
    gone: list[TrainedRecord]
    added: list[TrainedRecord]


def paired(old: Sequence[TrainedRecord], new: Sequence[TrainedRecord]) -> Pairing:
    """Pair by name. Pair unnamed documents by their tokens, a part of those, or their step."""
    pairing = Pairing([], list(old), list(new))
    if any(record.name != UNNAMED for record in (*old[:1], *new[:1])):
        return _by(pairing, lambda record: record.name)
    pairing = _by(pairing, _all_but_weights)
    pairing = _by(pairing, lambda record: record.body)
    pairing = _by_marks(pairing)
    # That holds only if the order is the same, which the pairs so far must then show.
    if all(one.steps == other.steps for one, other in pairing.pairs):
        pairing = _by(pairing, lambda record: record.steps, only_as_many=True)
    return pairing


def _by_marks(pairing: Pairing) -> Pairing:
    """Pair the documents that share the most marks. One that many documents have tells nothing."""
    holders = group_by(
        ((mark, at) for at, record in enumerate(pairing.added) for mark in set(record.marks)),
        itemgetter(0),
    )
    links = []
    for at, record in enumerate(pairing.gone):
        telling = (holders[mark] for mark in set(record.marks) if len(holders[mark]) <= _RARE)
        for other, shared in Counter(other for own in telling for _, other in own).items():
            alike = record.is_negative == pairing.added[other].is_negative
            links.append((alike, shared, record.steps == pairing.added[other].steps, at, other))
    gone = dict(enumerate(pairing.gone))
    added = dict(enumerate(pairing.added))
    for *_, at, other in sorted(links, reverse=True):
        if at in gone and other in added:
            pairing.pairs.append((gone.pop(at), added.pop(other)))
    return Pairing(pairing.pairs, list(gone.values()), list(added.values()))


def _all_but_weights(record: TrainedRecord) -> Hashable:
    return record.key, *(each[:2] for each in record.stretches)


def _by(
    pairing: Pairing,
    key: Callable[[TrainedRecord], Hashable],
    only_as_many: bool = False,
) -> Pairing:
    """Pair the records that are left and share a key.

    With `only_as_many`, both runs must have the same number of records with that key.
    """
    old = group_by(_in_order(pairing.gone), key)
    new = group_by(_in_order(pairing.added), key)
    result = Pairing(pairing.pairs, [], [])
    for shared in old | new:
        ours = old[shared]
        theirs = new[shared]
        fits = len(ours) == len(theirs) or not only_as_many
        count = min(len(ours), len(theirs)) if shared and fits else 0
        result.pairs.extend(zip(ours[:count], theirs[:count], strict=True))
        result.gone.extend(ours[count:])
        result.added.extend(theirs[count:])
    return result


def _in_order(records: Iterable[TrainedRecord]) -> list[TrainedRecord]:
    """The two sides of a pair may be equal once they are cut, but for the sign of their weights."""
    return sorted(records, key=lambda record: (record.steps, record.is_negative))
