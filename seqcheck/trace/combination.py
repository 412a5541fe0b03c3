"""How the backward passes of all ranks were combined into the gradient of one step."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from seqcheck.core.observation import Array
from seqcheck.trace.events import Backward, Samples
from seqcheck.trace.passes import Pass
from seqcheck.trace.replicas import Copy, Drift, Identity, Replicas

_LARGEST_RESIDUAL = 0.03
"""Sums in bf16 leave about a third of this."""
_FULL_RESIDUAL = 3e-4
OVERFLOWED = "fp16 overflowed"
ByIdentity = dict[Identity, Array]


def norm(values: ArrayLike) -> float:
    return float(np.linalg.norm(values))


class Applied(NamedTuple):
    """What one rank's optimizers were given."""

    gradient: Samples
    """The gradient before clipping, and without fp16's loss scale."""
    left: Samples
    """The gradient as it was found. It stays there unless it is cleared."""
    exact: bool
    """It was read at the optimizer. If not, it is as the last backward pass left it."""
    norms: list[float]
    """Those of its tensors, if no clipping was seen."""


@dataclass(frozen=True)
class Combination:
    factors: dict[Backward, float] = field(default_factory=dict)
    """What each backward pass was multiplied by. It is empty where that is unknown."""
    knows_scale: bool = False
    """If false, the factors are known only relative to each other."""
    fault: Literal["", "never applied", "not finite", "not synchronised", "not cleared"] = ""
    idle: tuple[int, ...] = ()
    """The ranks that took a backward pass and no step, though others stepped."""
    unequal: tuple[Identity, ...] = ()
    """The parameters whose copies are given different gradients."""
    rescaled: dict[Identity, float] = field(default_factory=dict)
    """The parameters that are given another multiple of their gradient than the rest."""
    clipping: dict[int, float] = field(default_factory=dict)
    """If the ranks clip by different factors, each rank's."""
    doubt: str = ""

    @property
    def scale(self) -> float:
        return max(map(abs, self.factors.values()), default=0.0)

    def given_drifts(self, drifts: Mapping[Identity, Drift]) -> "Combination":
        """Return it as a fault if the copies that got different gradients then drifted apart.

        An optimizer, or code after it, may still have brought the ranks together.
        """
        drifting = tuple(each for each in self.unequal if each in drifts)
        return Combination(fault="not synchronised", unequal=drifting) if drifting else self


def distance(one: Samples, other: Samples) -> float:
    """Return the norm of the shared samples' difference, as a share of the larger norm."""
    ours, theirs = shared(one, other)
    size = max(norm(ours), norm(theirs))
    return norm(ours - theirs) / size if size else 0.0 if len(ours) else np.inf


def shared(one: Samples, other: Samples) -> tuple[Array, Array]:
    """Return, end to end, the elements that both have."""
    names = [name for name in one if name in other and other[name].shape == one[name].shape]
    ours, theirs = (np.concatenate([np.zeros(0), *(x[n] for n in names)]) for x in (one, other))
    held = ~(np.isnan(ours) | np.isnan(theirs))
    return ours[held], theirs[held]


class Gradients:
    """A step's samples by parameter, with its copies and shards on all ranks put together."""

    def __init__(
        self, replicas: Replicas, given: dict[Backward, Samples], ranks: dict[int, Applied]
    ) -> None:
        self.replicas = replicas
        self.backwards = list(given)
        self.not_finite = {k for k, own in given.items() if not all(map(_is_finite, own.values()))}
        """If what was applied is finite, these were thrown away, as a trial on empty buffers is."""
        self.ranks = ranks
        self._identities = _with_whole_constants(replicas, ranks)
        self.unequal: list[Identity] = []
        self.left = self._merged({rank: each.left for rank, each in ranks.items()}, [])
        self.applied = self._merged({r: each.gradient for r, each in ranks.items()}, self.unequal)
        self.given: dict[Identity, dict[Backward, Array]] = defaultdict(dict)
        for backward, samples in given.items():
            if backward in self.not_finite:
                continue
            is_a_peer = replicas.places[backward.rank].tp > 0
            for name, values in samples.items():
                own = self.given[self._identities[Copy(backward.rank, name)]]
                # TP ranks each compute the whole gradient of what they do not split.
                twins = (each for key, each in own.items() if key.number == backward.number)
                if not (is_a_peer and any(_is_close(values, each, 1e-6) for each in twins)):
                    own[backward] = values

    def _merged(self, by_rank: dict[int, Samples], unequal: list[Identity]) -> ByIdentity:
        found: ByIdentity = {}
        sizes = [np.nanmax(abs(v), initial=0) for own in by_rank.values() for v in own.values()]
        floor = 1e-3 * max(sizes, default=0)
        for rank, samples in sorted(by_rank.items()):
            for name, values in samples.items():
                identity = self._identities[Copy(rank, name)]
                earlier = found.setdefault(identity, values)
                if not _is_close(earlier, values, _LARGEST_RESIDUAL, floor):
                    unequal.append(identity)
                elif earlier is not values:
                    found[identity] = np.where(np.isnan(earlier), values, earlier)
        return found

    def applied_again(self, earlier: list[ByIdentity]) -> Iterator[str]:
        """Yield the parameters that still have the last step's gradient, with no backward pass."""
        for before in [] if self.backwards else earlier:
            for identity in before.keys() & self.left.keys():
                now = self.left[identity]
                if _is_varied(now) and _is_close(before[identity], now, _FULL_RESIDUAL):
                    yield identity.name

    def shared_by_unequal(self) -> Iterator[tuple[Copy, Copy]]:
        """Yield the parameters on two ranks that are given one gradient, and are no copies."""
        firsts: dict[bytes, Copy] = {}
        for rank, applied in self.ranks.items():
            for name, values in applied.gradient.items():
                copy = Copy(rank, name)
                if _is_varied(values):
                    first = firsts.setdefault(values.tobytes(), copy)
                    facts = [self.replicas.facts[each] for each in (first, copy)]
                    starts = {each.get("start") for each in facts} - {None}
                    experts = {each.get("expert_rank") for each in facts}
                    on_two_stages = (
                        len({self.replicas.places[c.rank].stage for c in (first, copy)}) > 1
                    )
                    are_unequal = len(starts) > 1 or len(experts) > 1
                    if are_unequal and (first.name == name or on_two_stages):
                        yield first, copy


def _with_whole_constants(replicas: Replicas, ranks: dict[int, Applied]) -> dict[Copy, Identity]:
    """Return the identities, with one for a constant that TP ranks hold whole in a split module.

    A row-parallel layer's bias is one. Only its gradient, which is the same on them all, shows it.
    """
    if not any(place.tp for place in replicas.places.values()):
        return replicas.identities
    firsts: dict[tuple[str, bytes], Identity] = {}
    joined = {}
    for rank, applied in sorted(ranks.items()):
        for name, values in applied.gradient.items():
            copy = Copy(rank, name)
            if replicas.facts[copy].get("is_constant") and _is_varied(values):
                first = firsts.setdefault((name, values.tobytes()), replicas.identities[copy])
                if replicas.places[rank].tp:
                    joined[replicas.identities[copy]] = first
    return {copy: joined.get(each, each) for copy, each in replicas.identities.items()}


def _is_varied(values: Array) -> bool:
    """True if two gradients cannot have these samples in common by chance."""
    return len(np.unique(values[np.isfinite(values)])) > 4


def _is_finite(values: Array) -> bool:
    return bool(np.isfinite(values).all())


def _is_close(one: Array, other: Array, tolerance: float, floor: float = 0.0) -> bool:
    if one.shape != other.shape:
        return False
    both = np.isfinite(one) & np.isfinite(other)
    size = max(norm(one[both]), norm(other[both]), floor)
    return norm(one[both] - other[both]) <= tolerance * size


def combination_of(
    gradients: Gradients,
    passes: Sequence[Pass],
    earlier: list[ByIdentity],
    is_skipped: bool,
    has_unseen_ranks: bool,
) -> Combination:
    """Return a step's combination. `earlier` is the gradient of the step before, if it had one."""
    fp16 = any(each.dtype == "float16" for each in passes)
    if fp16 and (is_skipped or any(each.may_have_overflowed for each in passes)):
        return Combination(doubt=OVERFLOWED)
    if is_skipped:  # Outside fp16, an overflow does not come of the loss scale alone.
        return Combination(fault="not finite")
    idle = {each.rank for each in gradients.backwards} - gradients.ranks.keys()
    if idle or not gradients.ranks:
        return Combination(fault="never applied", idle=tuple(sorted(idle)) * bool(gradients.ranks))
    if any(np.isinf(values).any() for values in gradients.applied.values()):
        return Combination(doubt=OVERFLOWED) if fp16 else Combination(fault="not finite")
    if has_unseen_ranks:
        return Combination(doubt="some ranks were not seen")
    alike = dict.fromkeys(gradients.backwards, 1.0)
    if gradients.unequal:
        doubt = "the ranks are combined where it cannot be seen"
        return Combination(alike, unequal=tuple(gradients.unequal), doubt=doubt)
    if not gradients.applied:
        return Combination(alike, doubt="the optimizer's gradients could not be read")
    half = any(each.is_half for each in passes)
    equations = _Equations(gradients, half)
    if equations.are_empty:
        return Combination(alike, doubt="every gradient that was sampled is zero")
    found = replace(equations.solved(earlier), clipping=_uneven_clipping(gradients.ranks))
    if found.factors:
        found = replace(found, factors=found.factors | dict.fromkeys(gradients.not_finite, 0.0))
    is_exact = all(each.exact for each in gradients.ranks.values())
    norms = [each.norms for each in gradients.ranks.values()]
    # Copies of a tensor have the same norm, and count once.
    totals = [norm(own) for own in (*norms, list({value for own in norms for value in own}))]
    return replace(found, knows_scale=is_exact and not any(_is_round(t, half) for t in totals))


def _uneven_clipping(ranks: dict[int, Applied]) -> dict[int, float]:
    """Return the one factor by which each rank clips all its gradients, unless they agree."""
    factors = {}
    for rank, applied in ranks.items():
        before, after = shared(applied.gradient, applied.left)
        factor = norm(after) / norm(before) if before.any() else np.nan
        if norm(after - factor * before) < 0.01 * norm(after):
            factors[rank] = factor
    return factors if factors and min(factors.values()) < 0.98 * max(factors.values()) else {}


class _Equations:
    """For each parameter: its applied samples, and a column for each backward pass's."""

    def __init__(self, gradients: Gradients, half: bool) -> None:
        self._backwards = gradients.backwards
        self._tolerance = _LARGEST_RESIDUAL if half else _FULL_RESIDUAL
        self._held: dict[Identity, Array] = {}
        self._rows: dict[Identity, tuple[Array, Array]] = {}
        column = {backward: at for at, backward in enumerate(self._backwards)}
        for identity, found in gradients.applied.items():
            held = ~np.isnan(found)
            basis = np.zeros((held.sum(), len(column)))
            for backward, values in gradients.given[identity].items():
                basis[:, column[backward]] = values[held]
            if basis.any():
                self._held[identity] = held
                self._rows[identity] = (basis, found[held])
        usual = np.median([norm(basis) for basis, _ in self._rows.values()] or [0])
        # What is left of a gradient that cancels out, as a key's bias has, is only rounding.
        self._rows = {k: row for k, row in self._rows.items() if norm(row[0]) > 1e-4 * usual}
        self.are_empty = not self._rows
        self._say = {key: _say_of(gradients.replicas, key) for key in self._rows}

    def solved(self, earlier: list[ByIdentity]) -> Combination:
        """Return the simplest combination that explains the applied gradient.

        In turn: one factor for all backward passes, one for each, and the last step's gradient too.
        """
        factors = np.ones(len(self._backwards))
        multiples = self._multiples(factors)
        if 5 * np.isnan(list(multiples.values())).sum() > len(multiples):
            basis, found = (np.concatenate(each) for each in zip(*self._rows.values(), strict=True))
            _, misfit = _fit(basis.sum(axis=1, keepdims=True), found)
            own, own_misfit = _fit(basis, found)
            if misfit > 5 * own_misfit + 1e-4:
                # A backward pass that reached no sampled parameter is taken on by a later one.
                factors = np.where(basis.any(axis=0), own, own[abs(own).argmax()])
                misfit = own_misfit
            left = [self._flat(each) for each in earlier]
            _, least = _fit(np.column_stack([basis, *left]), found)
            if least < _LARGEST_RESIDUAL and misfit > 5 * least + 1e-4:
                return Combination(fault="not cleared")
            if misfit > _LARGEST_RESIDUAL:
                return Combination(doubt=_no_sum("the optimizer's gradient", misfit))
            self._tolerance = max(self._tolerance, 3 * misfit)
            multiples = self._multiples(factors)
        return self._with_multiples(factors, multiples)

    def _flat(self, samples: ByIdentity) -> Array:
        parts = (samples.get(key, 0.0 * self._held[key])[self._held[key]] for key in self._rows)
        return np.asarray(np.nan_to_num(np.concatenate(list(parts)), posinf=0, neginf=0))

    def _multiples(self, factors: Array) -> dict[Identity, float]:
        """Return each parameter's multiple of the weighted sum, or NaN if it is given none."""
        multiples = {}
        for identity, (basis, found) in self._rows.items():
            expected = basis @ factors
            multiple = float(expected @ found / max(expected @ expected, 1e-300))
            noise = self._tolerance * abs(multiple) * norm(abs(basis) @ abs(factors))
            multiples[identity] = multiple if norm(found - multiple * expected) <= noise else np.nan
        return multiples

    def _with_multiples(self, factors: Array, multiples: dict[Identity, float]) -> Combination:
        known = sorted(
            (each, self._say[key]) for key, each in multiples.items() if np.isfinite(each)
        )
        if not known:
            return Combination(doubt=_no_sum("the optimizer's gradient", None))
        says = np.cumsum([say for _, say in known])
        usual = known[int(np.searchsorted(says, says[-1] / 2))][0]
        rescaled = {}
        for identity, multiple in multiples.items():
            basis, _ = self._rows[identity]
            cancelling = norm(abs(basis) @ abs(factors)) / max(norm(basis @ factors), 1e-300)
            if usual and abs(multiple / usual - 1) > 0.01 + 2 * self._tolerance * cancelling:
                rescaled[identity] = multiple / usual
        odd = [identity.name for identity, multiple in multiples.items() if np.isnan(multiple)]
        return Combination(
            dict(zip(self._backwards, (factors * usual).tolist(), strict=True)),
            rescaled=rescaled,
            doubt=_no_sum(f"the gradient of {odd[0]}", None) if odd else "",
        )


def _say_of(replicas: Replicas, identity: Identity) -> float:
    """Return how much a parameter counts towards the usual multiple, from which others may stray.

    Norms and experts are the likeliest to stray. Norms are small, and experts have few DP copies.
    """
    copies = replicas.copies[identity]
    over_dp = sum(replicas.places[copy.rank] == (identity.stage, 0) for copy in copies)
    return float(
        np.sqrt(max(replicas.facts[c].get("size", 1) for c in copies)) * max(over_dp, 1) ** 4
    )


def _no_sum(what: str, misfit: float | None) -> str:
    residual = "" if misfit is None else f" (residual {misfit:.2g})"
    return f"{what} is no weighted sum of those of the backward passes{residual}"


def _fit(columns: Array, found: Array) -> tuple[Array, float]:
    sizes = np.maximum(np.linalg.norm(columns, axis=0), 1e-300)
    factors = np.linalg.lstsq(columns / sizes, found, rcond=1e-5)[0] / sizes
    return factors, norm(columns @ factors - found) / max(norm(found), 1e-300)


def _is_round(total: float, half: bool) -> bool:
    """True if the total norm is a round value, such as 1.0, which suggests manual clipping."""
    if not total or not np.isfinite(total):
        return False
    digits, tolerance = (1, 5e-3) if half else (2, 3e-5)
    return bool(abs(float(f"{total:.{digits}g}") / total - 1) < tolerance)
