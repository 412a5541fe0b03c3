"""Joins the parts of a forward pass that pipeline stages and TP ranks computed, by their values.

A stage takes, bit for bit, what the one before it gave. TP ranks hold different weights, and are
given the same tokens. So no schedule, process group or order of ranks needs to be known.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from seqcheck.trace.events import Backward, Event
from seqcheck.trace.passes import Pass, Probe
from seqcheck.trace.readings import LastPart, labels_of

_FACTS = ("table", "dtype", "has_fp8", "has_attention", "window", "random", "dropout_is_off")


class Place(NamedTuple):
    stage: int = 0
    tp: int = 0


@dataclass(eq=False)
class _Part:
    """What one rank computed of a forward pass."""

    rank: int
    facts: Event = field(default_factory=dict)
    readings: list[tuple[Backward, Event]] = field(default_factory=list)
    backwards: set[Backward] = field(default_factory=set)
    following: "_Part | None" = None


Chain = list[_Part]


class Stages:
    """`parameters` are those of each rank, and `world` the number of ranks, seen or not."""

    def __init__(self, parameters: Mapping[int, Mapping[str, Event]], world: int) -> None:
        self._parameters = parameters
        self._world = world
        self.places: dict[int, Place] = {}
        """Those of the ranks that have had a part in a pass so far."""

    def passes_in(self, backwards: Iterable[tuple[Backward, Event]]) -> list[Pass]:
        """Return the forward passes that some backward passes reached."""
        parts: dict[tuple[int, int], _Part] = {}
        for backward, event in backwards:
            for forward in event["forwards"]:
                part = parts.setdefault((backward.rank, forward["number"]), _Part(backward.rank))
                part.facts |= forward
                part.readings += [(backward, reading) for reading in forward["readings"]]
                part.backwards.add(backward)
        chains = _chains([parts[key] for key in sorted(parts)])
        return [self._joined(peers) for peers in self._peers(chains)]

    def _peers(self, chains: list[Chain]) -> list[list[Chain]]:
        """Group the chains that TP ranks computed together."""
        groups: list[list[Chain]] = []
        by_tokens: dict[tuple[str, int], list[list[Chain]]] = defaultdict(list)
        seen: Counter[tuple[str, int]] = Counter()
        for chain in chains:
            tokens = str(chain[0].facts["tokens"]) if self._world > 1 else ""
            seen[tokens, chain[0].rank] += 1
            alike = by_tokens[tokens, seen[tokens, chain[0].rank]]
            group = next((g for g in alike if all(self._are_peers(chain, c) for c in g)), None)
            if group is None:
                alike.append(group := [])
                groups.append(group)
            group.append(chain)
        return groups

    def _are_peers(self, one: Chain, other: Chain) -> bool:
        """True if two chains with the same tokens are parts of a model, and no copies of it."""
        if len(one) != len(other) or not any(part.facts.get("communicates") for part in one):
            return False
        for ours, theirs in zip(one, other, strict=True):
            held = self._parameters[theirs.rank]
            for name, known in self._parameters[ours.rank].items():
                peer = held.get(name, {})
                starts = {known.get("start"), peer.get("start")} - {None}
                is_split = any(known.get(key) != peer.get(key) for key in ("slice", "expert_rank"))
                if len(starts) > 1 or is_split:
                    return True
        # Frozen weights are not followed, and different slices of the vocabulary show in the head.
        logits = ([r.get("normalisers") for _, r in chain[-1].readings] for chain in (one, other))
        return bool(next(logits) != next(logits))

    def _joined(self, peers: list[Chain]) -> Pass:
        chain = peers[0]
        first = chain[0].facts
        tokens = np.array(first["tokens"])
        ends = [LastPart(c[-1].readings, c[-1].facts.get("rows")) for c in peers]
        is_seen_whole = len(self._parameters) == self._world
        labels = labels_of(tokens, ends, is_one_of_many=self._world > 1, is_sure=is_seen_whole)
        if not labels.doubt or len(chain) > 1 or len(peers) > 1:
            for tp, each in enumerate(peers):
                for stage, rank in enumerate(dict.fromkeys(part.rank for part in each)):
                    self.places[rank] = max(self.places.get(rank, Place()), Place(stage, tp))

        def grid(values: Any) -> Any:
            return None if values is None else np.reshape(values, tokens.shape)

        probes = first.get("probes", ()) if len(chain) == 1 else ()
        smoothings = (reading.get("smoothing") for _, reading in chain[-1].readings)
        return Pass(
            smoothing=next(smoothings, None) if len(peers) == 1 else None,
            rank=chain[0].rank,
            tokens=tokens,
            **vars(labels),
            backwards={backward for part in chain for backward in part.backwards},
            probes=[Probe(grid(probe["cells"]), grid(probe["moved"])) for probe in probes],
            communicates=any(part.facts.get("communicates") for part in chain),
            lookups=[(each[0].rank, each[0].facts.get("lookup", "")) for each in peers],
            **{name: grid(first.get(name)) for name in ("positions", "mask", "text")},
            **{name: first[name] for name in _FACTS if name in first},
        )


def _chains(parts: list[_Part]) -> list[Chain]:
    """Return, for each part that began with tokens, all the stages that it went through."""
    givers: dict[int, list[_Part]] = defaultdict(list)
    for part in parts:
        for signature in part.facts.get("gives", ()):
            givers[signature].append(part)
    for part in parts:
        found = (giver for each in part.facts.get("takes", ()) for giver in givers[each])
        # TP ranks may all give the same. They are then paired in their order.
        free = (giver for giver in found if giver is not part and giver.following is None)
        if giver := next(free, None):
            giver.following = part
    chains = [[part] for part in parts if part.facts["tokens"] is not None]
    for chain in chains:
        while following := chain[-1].following:
            chain.append(following)
    return chains
