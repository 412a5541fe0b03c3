"""The collectives that ranks report, and the check that they match each other.

The check replays each rank's calls in order, and lets a rank past a wait only when every member has
made the matching call. So the verdict does not depend on timing or on what the backend buffers,
and a deadlock is known as soon as no rank can move, with no timeout.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from seqcheck.core.observation import Crash, short_path

TensorMeta = tuple[tuple[int, ...], str]
"""A tensor's shape and dtype."""
RULE = "collectives-match"


class CollectiveCall(NamedTuple):
    """The rank is about to issue a collective."""

    number: int
    group: str
    members: tuple[int, ...]
    operation: str
    blocking: bool
    line: tuple[str, int]
    tensors: tuple[TensorMeta, ...] = ()
    """The tensors whose shape and dtype must be the same on every member."""
    sends: tuple[TensorMeta, ...] = ()
    receives: tuple[TensorMeta, ...] = ()
    root: int | None = None
    """The source of a broadcast, the destination of a gather, or the peer of a send."""
    reduction: str | None = None
    tag: int = 0
    by_order: bool = False
    """The backend is NCCL, which ignores tags and pairs sends with receives in their order."""
    strides: tuple[int, ...] | None = None
    """Given for a tensor that is not contiguous."""
    has_gaps: bool = False
    """The tensor skips elements in memory, unlike a transposed one."""


class Wait(NamedTuple):
    """The rank now blocks until its call of that number is complete."""

    number: int


Event = CollectiveCall | Wait | None
"""None means that the rank has finished the case."""


@dataclass
class _Collective:
    """One collective, with the calls that have been made to it."""

    members: tuple[int, ...]
    calls: dict[int, CollectiveCall] = field(default_factory=dict)
    disagreement: str = ""

    @property
    def complete(self) -> bool:
        return len(self.calls) == len(self.members) and not self.disagreement


class CollectiveChecker:
    """Replays the collectives of one case, as the ranks report them."""

    def __init__(self, world_size: int) -> None:
        self._queues = [deque[Event]() for _ in range(world_size)]
        self._call_counts: Counter[object] = Counter()
        self._collectives: dict[object, _Collective] = {}
        self._by_call: dict[tuple[int, int], _Collective] = {}
        self._waiting: dict[int, _Collective] = {}
        self._finished: set[int] = set()
        self._any_source_receivers: set[int] = set()
        self._unmet_tags: dict[object, set[int]] = defaultdict(set)
        """For each sender and receiver, the tags of receives that were paired with another tag."""

    def record(self, rank: int, event: Event) -> None:
        """Take a rank's next event, and replay as much as it lets the ranks do."""
        self._queues[rank].append(event)
        ready = [rank]
        while ready:
            rank = ready.pop()
            queue = self._queues[rank]
            while queue and not self._is_stuck(rank):
                self._waiting.pop(rank, None)
                ready += self._replay(rank, queue.popleft())

    def _replay(self, rank: int, event: Event) -> Iterable[int]:
        """Apply one event of a rank, and return the ranks that it may unblock."""
        if event is None:
            self._finished.add(rank)
            return ()
        if isinstance(event, Wait):
            if awaited := self._by_call.get((rank, event.number)):
                self._waiting[rank] = awaited
            return ()
        if event.operation == "recv_any":
            self._any_source_receivers.add(rank)
            return event.members
        members = event.members
        channel = (event.group, members, 0)
        if event.operation in ("send", "recv"):
            assert event.root is not None
            members = (rank, event.root) if event.operation == "send" else (event.root, rank)
            channel = (f"{event.group} to", members, 0 if event.by_order else event.tag)
        self._call_counts[channel, rank] += 1
        key = channel, self._call_counts[channel, rank]
        collective = self._collectives.setdefault(key, _Collective(members))
        collective.disagreement = collective.disagreement or _disagreement(collective, rank, event)
        collective.calls[rank] = event
        if event.by_order and len(collective.calls) == 2:
            collective.disagreement = collective.disagreement or self._misorder(channel, collective)
        self._by_call[rank, event.number] = collective
        if event.blocking:
            self._waiting[rank] = collective
        return members if collective.complete else ()

    def _misorder(self, channel: object, pair: _Collective) -> str:
        """Return a disagreement if an earlier receive wanted this send's tag, and got another.

        Tags that differ are harmless by themselves, as when each rank gives its own number.
        """
        sender, receiver = pair.members
        sent = pair.calls[sender].tag
        received = pair.calls[receiver].tag
        if sent != received:
            self._unmet_tags[channel].add(received)
        if sent == received or sent not in self._unmet_tags[channel]:
            return ""
        return (
            f"order: Rank {receiver} receives tag {sent} in another order than rank {sender} sends "
            "it. NCCL ignores tags, and pairs sends with receives in the order of the calls."
        )

    def _blocks(self, collective: _Collective) -> bool:
        # The backend picks the sender for a receive from any source, so no such send has to block.
        first = next(iter(collective.calls.values()))
        return not collective.complete and not (
            first.operation == "send" and first.root in self._any_source_receivers
        )

    def _is_stuck(self, rank: int) -> bool:
        return rank in self._waiting and self._blocks(self._waiting[rank])

    def running(self) -> list[int]:
        """Return the ranks that have not finished, and are not waiting for another."""
        ranks = range(len(self._queues))
        return [rank for rank in ranks if not (rank in self._finished or self._is_stuck(rank))]

    def unmet(self) -> list[_Collective]:
        """Return the collectives that some member has not called, or whose members disagree."""
        return list(filter(self._blocks, self._collectives.values()))

    def mismatch(self) -> Crash | None:
        """Return a crash for the first collective whose members disagree on its arguments."""
        mismatched = [each for each in self._collectives.values() if each.disagreement]
        if not mismatched:
            return None
        collective = min(
            mismatched, key=lambda c: (min(call.number for call in c.calls.values()), c.members)
        )
        cause, _, message = collective.disagreement.partition(": ")
        return Crash(
            rule=RULE, cause=cause, message=message, frames=_format_calls(collective.calls)
        )

    def deadlock(self) -> Crash | None:
        """Return a crash for a call that some member never makes. Ask once no rank is running."""
        unmet = self.unmet()
        if not unmet:
            return None
        collective = min(unmet, key=lambda c: (c not in self._waiting.values(), min(c.calls)))
        absent = [rank for rank in collective.members if rank not in collective.calls]
        elsewhere = {
            r: self._waiting[r].calls[r]
            for r in absent
            if r in self._waiting and r not in self._finished
        }
        ended = [f"rank {rank} finished without it" for rank in absent if rank not in elsewhere]
        operation = next(iter(collective.calls.values())).operation
        return Crash(
            rule=RULE,
            cause="unmet",
            message=(
                f"{_format_ranks(collective.calls).capitalize()} issued a collective, "
                f"{operation}, that {_format_ranks(absent)} never will."
            ),
            frames=(*_format_calls(collective.calls | elsewhere), *ended[:4]),
        )


def _disagreement(collective: _Collective, rank: int, call: CollectiveCall) -> str:
    """Return how a call disagrees with the other members' calls, as `cause: message`, or ""."""
    if call.has_gaps:
        return (
            f"not contiguous: Rank {rank} passed a tensor that is not contiguous to "
            f"{call.operation}."
        )
    for other, theirs in collective.calls.items():
        pair = _format_ranks((other, rank)).capitalize()
        point_to_point = {call.operation, theirs.operation} == {"send", "recv"}
        if call.operation != theirs.operation and not point_to_point:
            return f"operation: {pair} issued different collectives."
        if call.root != theirs.root and not point_to_point:
            return f"source: {pair} name different root ranks in a {call.operation}."
        if call.reduction != theirs.reduction:
            return f"reduction: {pair} reduce in different ways."
        mine = collective.members.index(rank)
        its = collective.members.index(other)
        compared = [(call.tensors, theirs.tensors)]
        if call.sends and theirs.receives:
            compared.append((_for_member(call.sends, its), _for_member(theirs.receives, mine)))
        if theirs.sends and call.receives:
            compared.append((_for_member(theirs.sends, mine), _for_member(call.receives, its)))
        for a, b in compared:
            if a != b:
                what = "shape" if [f[0] for f in a] != [f[0] for f in b] else "dtype"
                return f"{what}: {pair} disagree on the {what} in a {call.operation}."
        if call.strides != theirs.strides:
            return f"not contiguous: {pair} passed tensors with different strides."
        if not call.sends and not call.receives:
            break  # All earlier calls agree with each other.
    return ""


def _for_member(tensors: tuple[TensorMeta, ...], member: int) -> tuple[TensorMeta, ...]:
    return tensors if len(tensors) == 1 else tensors[member : member + 1]


def _format_ranks(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def _format_calls(calls: dict[int, CollectiveCall]) -> tuple[str, ...]:
    """Return one line for each distinct call, with the ranks that made it."""
    ranks_by_text = defaultdict(list)
    for rank, call in sorted(calls.items()):
        labelled = {"": call.tensors, "sends ": call.sends, "receives ": call.receives}
        parts = [label + _format_tensors(tensors) for label, tensors in labelled.items() if tensors]
        named = {
            "peer" if call.operation in ("send", "recv") else "root": call.root,
            "op": call.reduction,
            "tag": call.tag or None,
            "strides": call.strides,
        }
        parts += [f"{name}={value}" for name, value in named.items() if value is not None]
        text = (
            f"{call.operation}({', '.join(parts)}) in group {call.group} of "
            f"{list(call.members)} at "
            f"{short_path(call.line[0])}:{call.line[1]}"
        )
        ranks_by_text[text].append(rank)
    return tuple(f"{_format_ranks(ranks)}: {text}" for text, ranks in ranks_by_text.items())[:8]


def _format_tensors(tensors: tuple[TensorMeta, ...]) -> str:
    return " ".join(f"{dtype}{list(shape)}" for shape, dtype in tensors[:8])
