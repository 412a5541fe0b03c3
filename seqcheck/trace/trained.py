"""Writes down what was trained, from batches of any form."""

import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from seqcheck.core import trained as form
from seqcheck.core.observation import Array
from seqcheck.core.trained import Stretch, Trained, TrainedRecord, TrainedStep
from seqcheck.trace.batch import Batch
from seqcheck.trace.source import SIGNS, Source
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.training import MicroBatch, ObservedStep, Training
from seqcheck.trace.vocabulary import EOS, IGNORE, example_name

_ROLES = (form.CONTEXT, form.TRAINED, form.MISLABELLED, form.MASKED_END, form.END)
_TAIL = 3
"""A chat template may put a line break or two after the end token."""
_EDGE = 8
_SHOWN = 60
_LONGEST_SHOWN = 400
"""The words of so many records are kept, of the smallest that have no more tokens than this."""


@dataclass
class TrainedOnce:
    """One time that a record, or a document, is trained on."""

    name: str
    tokens: Array
    labels: Array
    """The token that is trained in each one's place, or a negative number."""
    step: int = 0
    weights: Array | None = None
    """Each label's weight, as a multiple of its step's mean. An infinite one gives only a sign."""
    cut: tuple[int, int] = (0, 0)
    """How many of the record's tokens are missing before and after."""


def _digest(text: object) -> str:
    data = text.astype("<i8").tobytes() if isinstance(text, np.ndarray) else str(text).encode()
    return f"{zlib.crc32(data):08x}"


@dataclass(frozen=True)
class Lister:
    """`ends` are the ids that end a record, and `word` gives the text of an id."""

    ends: Collection[int]
    word: Callable[[int], str]
    is_generated: bool = False
    """The words are then what is digested, since ids change with the number of records."""
    is_half: bool = False

    def trained(self, uses: Sequence[TrainedOnce], **fields: Any) -> Trained:
        """Return the uses as a `Trained`, with these further fields."""
        firsts: dict[int | str, TrainedOnce] = {}
        steps = defaultdict(list)
        for index, use in enumerate(uses):
            key = index if use.name == form.UNNAMED else use.name
            firsts.setdefault(key, use)
            steps[key].append(use.step)
        listed = [(self._record(use, steps[key]), use) for key, use in firsts.items()]
        listed.sort(key=lambda pair: _place(pair[0]))
        small = heapq.nsmallest(_SHOWN, listed, key=lambda pair: pair[0].kept)
        totals: dict[str, Any] = {
            "tokens": sum(record.kept for record, _ in listed),
            "labels": sum(record.count(*form.LABELS) for record, _ in listed),
        }
        if rest := listed[form.MOST_RECORDS :]:
            totals["rest"] = _digest([(r.key, [s[:2] for s in r.stretches]) for r, _ in rest])
        return Trained(
            records=tuple(str(record) for record, _ in listed[: form.MOST_RECORDS]),
            words={r.key: self._words(use) for r, use in small if r.kept <= _LONGEST_SHOWN},
            is_half=self.is_half,
            private=not self.is_generated,
            **totals | fields,
        )

    def _words(self, use: TrainedOnce) -> str:
        return "\t".join(repr(self.word(token))[1:-1] for token in use.tokens.tolist())

    def _record(self, use: TrainedOnce, steps: list[int]) -> TrainedRecord:
        tokens = use.tokens
        roles = np.where(use.labels < 0, 0, np.where(use.labels == tokens, 1, 2))
        tail = enumerate(tokens[-_TAIL:].tolist(), start=max(len(tokens) - _TAIL, 0))
        end = next((at for at, token in tail if token in self.ends and at), len(tokens))
        if end < len(tokens) and roles[end] < 2:
            roles[end] += 3
        starts = [0, *(np.flatnonzero(roles[1:] != roles[:-1]) + 1).tolist()]
        stretches = [Stretch(use.cut[0], form.CUT)]
        for start, stop in zip(starts, [*starts[1:], len(tokens)], strict=True):
            role = _ROLES[roles[start]]
            is_weighed = use.weights is not None and role in form.LABELS
            weight = self._weight(use.weights[start:stop]) if is_weighed else ""  # type: ignore[index]
            stretches.append(Stretch(stop - start, role, weight))
        stretches.append(Stretch(use.cut[1], form.CUT))
        spelt: Any = list(map(self.word, tokens.tolist())) if self.is_generated else tokens
        return TrainedRecord(
            use.name,
            tuple(sorted(steps)),
            tuple(each for each in stretches if each.tokens),
            _digest(spelt[:end]),
            _digest(spelt[end:])[:4],
            _marks(tokens[:end]) if use.name == form.UNNAMED else (),
        )

    def _weight(self, weights: Array) -> str:
        known = weights[~np.isnan(weights)]
        if not known.size:
            return "?"
        middle = float(np.sort(known)[len(known) // 2])
        if np.isinf(middle) or np.ptp(known) > 0.2 * abs(middle):
            return "+" if middle > 0 else "-"
        return f"{rounded(middle, self.is_half):g}"


def rounded(number: float, is_half: bool) -> float:
    """Return the digits of a number that rounding in the run does not move."""
    if abs(abs(number) - 1) < (0.02 if is_half else 0.005):
        return float(np.sign(number))
    return float(f"{number:.{2 if is_half else 3}g}")


def _place(record: TrainedRecord) -> tuple[object, ...]:
    """Return a record's place in the list, which no shuffle changes."""
    name = record.name.rstrip("+-")
    return len(name), name, record.name, record.body, record.steps


def _marks(tokens: Array) -> tuple[str, ...]:
    """Return digests of the start, of the end, and of a few stretches chosen by their content."""
    edges = [tokens[:_EDGE], tokens[-_EDGE:]]
    if len(tokens) > _EDGE:
        windows = np.lib.stride_tricks.sliding_window_view(tokens, _EDGE)
        ranks = windows @ (31 ** np.arange(_EDGE)) % 1_000_003
        edges += list(windows[np.argsort(ranks, kind="stable")[: 1 + len(tokens) // 256][:4]])
    return tuple(_digest(each)[:6] for each in edges)


def _cut_out(batch: Batch, predicts: Array, cells: Array) -> tuple[Array, Array, Array]:
    """Return a document's tokens and labels, and the cell that predicts each label."""
    before = cells - 1
    labels = np.where(cells % batch.width > 0, predicts[before], IGNORE)
    tokens = batch.tokens[cells]
    if labels[0] != tokens[0]:  # That is the last label of the document before.
        labels[0] = IGNORE
    last = cells[-1]
    has_next = (last + 1) % batch.width > 0 and not batch.padding[last + 1]
    if predicts[last] >= 0 and not (has_next and batch.tokens[last + 1] == predicts[last]):
        # Where inputs are shifted, a document's last token is a label and no input.
        tokens = np.append(tokens, predicts[last])
        labels = np.append(labels, predicts[last])
        before = np.append(before, last)
    return tokens, labels, before


def sequences_in(batch: TracedBatch) -> Array:
    """Return the number of each cell's generated sequence, or -1 for padding."""
    numbers = np.full(batch.tokens.size, -1)
    if len(batch.source.tokens):
        numbers[batch.cells] = np.where(batch.home < 0, -1, batch.source.sequence_of[batch.home])
    return numbers


def traced_uses(
    batches: Sequence[TracedBatch], steps: Sequence[int], weights: Sequence[Array | None]
) -> list[TrainedOnce]:
    """Return the uses of generated records. One that goes on in another row is joined."""
    parts: dict[int, list[tuple[int, int, TrainedOnce]]] = defaultdict(list)
    for batch, step, own in zip(batches, steps, weights, strict=True):
        numbers = sequences_in(batch)
        is_first = batch.starts | (np.diff(numbers, prepend=-1) != 0)
        cells = np.flatnonzero(numbers >= 0)
        for document in filter(len, np.split(cells, np.flatnonzero(is_first[cells])[1:])):
            tokens, labels, before = _cut_out(batch, batch.predicts, document)
            origins = batch.origin[document]
            origins = origins[origins >= 0]
            if origins.size:
                use = TrainedOnce("", tokens, labels, step, None if own is None else own[before])
                stop = int(origins.max()) + 1 + len(tokens) - len(document)
                parts[numbers[document[0]]].append((int(origins.min()), stop, use))
    return [use for n in parts for use in _joined(batches[0].source, n, parts[n])]


def _joined(
    source: Source, number: int, parts: list[tuple[int, int, TrainedOnce]]
) -> Iterator[TrainedOnce]:
    """Yield a sequence's first use, made of all its parts, and then each later one's first part."""
    sequence = source.sequences[number]
    name = example_name(sequence.example) + SIGNS[sequence.side]
    firsts: dict[int, tuple[int, int, TrainedOnce]] = {}
    for part in parts:
        firsts.setdefault(part[0], part)
    chain: list[tuple[int, int, TrainedOnce, int]] = []
    for start, stop, use in (firsts[start] for start in sorted(firsts)):
        if not chain or start >= chain[-1][1] - 1:  # Shifted rows share a token.
            skip = chain[-1][1] - start if chain and start < chain[-1][1] else 0
            chain.append((start, stop, use, skip))

    def joined(field: str) -> Array:
        return np.concatenate([getattr(use, field)[skip:] for _, _, use, skip in chain])

    start, _, first, _ = chain[0]
    whole = TrainedOnce(name, joined("tokens"), joined("labels"), first.step)
    is_weighed = all(use.weights is not None for _, _, use, _ in chain)
    whole.weights = joined("weights") if is_weighed else None
    # A template's tokens at either end are no part of the record that could be cut.
    own = np.flatnonzero(~source.special[sequence.span]) + sequence.start
    whole.cut = (int((own < start).sum()), int((own >= chain[-1][1]).sum()))
    yield whole
    later = (use for at, _, use in parts if at == start and use is not first)
    yield from (replace(whole, step=use.step) for use in later)


def generated_lister(source: Source, is_half: bool = False) -> Lister:
    def word(token: int) -> str:
        """A name without its offset, which a template's tokens would move."""
        origin = int(source.origin(np.array(token)))
        if origin < 0:
            return source.name_of(token)
        sequence = source.sequence_at(origin)
        before = np.count_nonzero(~source.special[sequence.start : origin])
        return f"{example_name(sequence.example)}{before}"

    return Lister({source.encoding.eos_token_id or EOS}, word, True, is_half)


def of_training(training: Training, **fields: Any) -> Trained | None:
    """Return what an observed job trained, or None if its labels could not be read."""
    if not training.batches or not all(each.seen.is_decoded for each in training.batches):
        return None
    is_half = any(step.is_half for step in training.steps)
    weights = []
    steps = []
    for step in training.steps:
        own, line = _weighed(training, step, is_half)
        weights += own
        steps.append(str(line))
    numbers = [each.step for each in training.batches]
    if training.source:
        batches: Any = [each.batch for each in training.batches]
        uses = traced_uses(batches, numbers, weights)
        lister = generated_lister(batches[0].source, is_half)
    else:
        uses = [u for pair in zip(training.batches, weights, strict=True) for u in _untraced(*pair)]
        lister = _users_lister(training, uses, is_half)
    is_complete = not training.may_stop
    return lister.trained(uses, steps=tuple(steps), is_complete=is_complete, **fields)


def _documents_in(each: MicroBatch) -> Iterator[Array]:
    """Yield the cells of each document, without any padding that ends it."""
    documents = each.documents
    for number in np.unique(documents[documents >= 0]):
        cells = np.flatnonzero(documents == number)
        tokens = each.batch.tokens[cells]
        if not each.live[cells].any() and (tokens == tokens[0]).all():
            continue
        is_trained = np.append(False, each.live[cells[:-1]])
        is_idle = (tokens == tokens[-1]) & ~is_trained & ~each.live[cells]
        padding = int(np.logical_and.accumulate(is_idle[::-1]).sum())
        # One such token is padding only if it follows the labels, and no mask says otherwise.
        is_own = padding < 2 and (each.batch.mask is not None or not is_trained[-2:].any())
        yield cells if is_own else cells[: len(cells) - padding]


def _untraced(each: MicroBatch, weights: Array | None) -> Iterator[TrainedOnce]:
    predicts = each.seen.targets.ravel()
    predicts = np.where(each.live & (predicts < 0), np.roll(each.batch.tokens, -1), predicts)
    for cells in _documents_in(each):
        tokens, labels, before = _cut_out(each.batch, predicts, cells)
        yield TrainedOnce(
            form.UNNAMED, tokens, labels, each.step, None if weights is None else weights[before]
        )


def _users_lister(training: Training, uses: Sequence[TrainedOnce], is_half: bool) -> Lister:
    """With no tokenizer in the process, the end token is one that ends most uncut documents."""
    texts: dict[int, str] = {}
    for each in training.batches:
        if each.seen.text is not None:
            spelt = zip(each.batch.tokens.tolist(), each.seen.text.ravel(), strict=True)
            texts |= {token: text for token, text in spelt if text}
    ends = {id for process in training.job for e in process.all("tokenizer") for id in e["added"]}
    longest = max((len(use.tokens) for use in uses), default=0)
    whole = [use for use in uses if len(use.tokens) < longest] or uses
    lasts = Counter(int(use.tokens[-1]) for use in whole)
    ends = ends or {token for token, count in lasts.items() if 2 * count > len(whole)}
    return Lister(ends, lambda token: str(texts.get(token) or f"#{token}"), False, is_half)


def _weighed(
    training: Training, step: ObservedStep, is_half: bool
) -> tuple[list[Array | None], TrainedStep]:
    """Return each micro-batch's weights as multiples of their mean, and the step's own line."""
    records = sum(len(each.examples) or len(list(_documents_in(each))) for each in step.batches)
    line = TrainedStep(records, len(step.label_weights), None)
    read = [each.seen.smoothing for each in step.batches if each.seen.smoothing is not None]
    if read and step is training.steps[0]:
        line = line._replace(smoothing=round(max(0.0, *read), 2))
    sizes = abs(step.label_weights[np.isfinite(step.label_weights)])
    if not step.weights or not sizes.any():
        return [None] * len(step.batches), line
    weights = [each.weights(step.combination) for each in step.batches]
    # Any other loss than a cross-entropy weighs by what the model has learnt in earlier steps.
    if training.unknown_loss and step is not training.steps[0]:
        with np.errstate(invalid="ignore"):
            return [each * np.inf for each in weights], line
    mean = float(sizes.mean())
    if step.combination.knows_scale:
        has_both_signs = (step.label_weights < 0).any() and (step.label_weights > 0).any()
        size = mean * (line.records if has_both_signs else line.labels)
        line = line._replace(gradient=rounded(size, is_half))
    return [each / mean for each in weights], line
