"""Decides from the ranks' announcements whether their collectives match.

It replays each rank's calls in order, and lets a rank past a wait only when every member has made
the matching call. So the verdict does not depend on timing or on what the backend buffers, and a
deadlock is known as soon as no rank can move, with no timeout.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from seqcheck.core.observation import Crash, short_path
from seqcheck.ranks.messages import Call, Form, Wait

RULE = "collectives-match"


@dataclass
class _Meeting:
    """One collective, with the calls that have been made to it."""

    members: tuple[int, ...]
    calls: dict[int, Call] = field(default_factory=dict)
    fault: str | None = None

    @property
    def complete(self) -> bool:
        return len(self.calls) == len(self.members) and not self.fault


class CollectiveChecker:
    def __init__(self, world_size: int) -> None:
        self._queues: list[deque[Call | Wait | None]] = [deque() for _ in range(world_size)]
        self._made: Counter[object] = Counter()
        self._meetings: dict[object, _Meeting] = {}
        self._of_call: dict[tuple[int, int], _Meeting] = {}
        self._waiting: dict[int, _Meeting] = {}
        self._finished: set[int] = set()
        self._take_any: set[int] = set()

    def hear(self, rank: int, event: Call | Wait | None) -> None:
        """None says that the rank has finished the case."""
        self._queues[rank].append(event)
        ready = [rank]
        while ready:
            rank = ready.pop()
            queue = self._queues[rank]
            while queue and not (rank in self._waiting and self._blocks(self._waiting[rank])):
                self._waiting.pop(rank, None)
                ready += self._play(rank, queue.popleft())

    def _play(self, rank: int, event: Call | Wait | None) -> Iterable[int]:
        """Returns the ranks that this may let go on."""
        if event is None:
            self._finished.add(rank)
            return ()
        if isinstance(event, Wait):
            if (rank, event.number) in self._of_call:
                self._waiting[rank] = self._of_call[rank, event.number]
            return ()
        if event.operation == "recv_any":
            self._take_any.add(rank)
            return event.members
        members, channel = event.members, (event.group, event.members, 0)
        if event.operation in ("send", "recv"):
            assert event.root is not None
            members = (rank, event.root) if event.operation == "send" else (event.root, rank)
            channel = (f"{event.group} to", members, event.tag)
        self._made[channel, rank] += 1
        meeting = self._meetings.setdefault((channel, self._made[channel, rank]), _Meeting(members))
        meeting.fault = meeting.fault or _fault(meeting, rank, event)
        meeting.calls[rank] = event
        self._of_call[rank, event.number] = meeting
        if event.blocking:
            self._waiting[rank] = meeting
        return members if meeting.complete else ()

    def _blocks(self, meeting: _Meeting) -> bool:
        # Which send a receive from any source takes is up to the backend, so none is held to it.
        first = next(iter(meeting.calls.values()))
        return not meeting.complete and not (
            first.operation == "send" and first.root in self._take_any
        )

    def running(self) -> list[int]:
        """The ranks that have neither finished nor are waiting for another."""
        stuck = {rank for rank, meeting in self._waiting.items() if self._blocks(meeting)}
        return [r for r in range(len(self._queues)) if r not in stuck and r not in self._finished]

    @property
    def settled(self) -> bool:
        return not any(map(self._blocks, self._meetings.values()))

    def mismatch(self) -> Crash | None:
        """Calls that met, and differ."""
        faulty = [meeting for meeting in self._meetings.values() if meeting.fault]
        if not faulty:
            return None
        meeting = min(faulty, key=lambda m: (min(c.number for c in m.calls.values()), m.members))
        cause, _, message = (meeting.fault or "").partition(": ")
        return Crash(rule=RULE, cause=cause, message=message, frames=_lines(meeting.calls))

    def deadlock(self) -> Crash | None:
        """A call that some member will never make. Meaningful once no rank is running."""
        unmet = [meeting for meeting in self._meetings.values() if self._blocks(meeting)]
        if not unmet:
            return None
        meeting = min(unmet, key=lambda m: (m not in self._waiting.values(), min(m.calls)))
        absent = [rank for rank in meeting.members if rank not in meeting.calls]
        elsewhere = {
            r: self._waiting[r].calls[r]
            for r in absent
            if r in self._waiting and r not in self._finished
        }
        ended = [f"rank {rank} finished without it" for rank in absent if rank not in elsewhere]
        operation = next(iter(meeting.calls.values())).operation
        return Crash(
            rule=RULE,
            cause="unmet",
            message=(
                f"{_ranks(meeting.calls).capitalize()} issued a collective, {operation}, that "
                f"{_ranks(absent)} never will."
            ),
            frames=(*_lines(meeting.calls | elsewhere), *ended[:4]),
        )


def _fault(meeting: _Meeting, rank: int, call: Call) -> str | None:
    if call.gaps:
        return (
            f"not contiguous: Rank {rank} passed a tensor that is not contiguous to "
            f"{call.operation}."
        )
    for other, theirs in meeting.calls.items():
        pair = _ranks((other, rank)).capitalize()
        point_to_point = {call.operation, theirs.operation} == {"send", "recv"}
        if call.operation != theirs.operation and not point_to_point:
            return f"operation: {pair} issued different collectives."
        if call.root != theirs.root and not point_to_point:
            return f"source: {pair} name different root ranks in a {call.operation}."
        if call.reduction != theirs.reduction:
            return f"reduction: {pair} reduce in different ways."
        mine, its = meeting.members.index(rank), meeting.members.index(other)
        compared = [(call.forms, theirs.forms)]
        if call.sends and theirs.receives:
            compared.append((_to(call.sends, its), _to(theirs.receives, mine)))
        if theirs.sends and call.receives:
            compared.append((_to(theirs.sends, mine), _to(call.receives, its)))
        for a, b in compared:
            if a != b:
                what = "shape" if [f[0] for f in a] != [f[0] for f in b] else "dtype"
                return f"{what}: {pair} disagree on the {what} in a {call.operation}."
        if call.strides != theirs.strides:
            return f"not contiguous: {pair} passed tensors that lie differently in memory."
        if not call.sends and not call.receives:
            break  # All earlier calls agree with each other.
    return None


def _to(forms: tuple[Form, ...], member: int) -> tuple[Form, ...]:
    return forms if len(forms) == 1 else forms[member : member + 1]


def _ranks(ranks: Iterable[int]) -> str:
    *others, last = sorted(ranks)
    return f"ranks {', '.join(map(str, others))} and {last}" if others else f"rank {last}"


def _lines(calls: dict[int, Call]) -> tuple[str, ...]:
    """One line for each distinct call, with the ranks that made it."""
    alike: dict[str, list[int]] = {}
    for rank, call in sorted(calls.items()):
        parts = [_forms(call.forms)] * bool(call.forms)
        parts += [f"sends {_forms(call.sends)}"] * bool(call.sends)
        parts += [f"receives {_forms(call.receives)}"] * bool(call.receives)
        named = {
            "peer" if call.operation in ("send", "recv") else "root": call.root,
            "op": call.reduction,
            "strides": call.strides,
        }
        parts += [f"{name}={value}" for name, value in named.items() if value is not None]
        text = (
            f"{call.operation}({', '.join(parts)}) in group {call.group} of "
            f"{list(call.members)} at "
            f"{short_path(call.line[0])}:{call.line[1]}"
        )
        alike.setdefault(text, []).append(rank)
    return tuple(f"{_ranks(ranks)}: {text}" for text, ranks in alike.items())[:8]


def _forms(forms: tuple[Form, ...]) -> str:
    return " ".join(f"{dtype}{list(shape)}" for shape, dtype in forms[:8])
