"""Works out what to expect of a trainer's passes over a case's rows."""

from math import factorial, prod

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import LoaderRun
from seqcheck.targets.trainer.options import LoopOptions
from seqcheck.targets.trainer.ordering import Spans
from seqcheck.trace.source import Source

ENOUGH_ORDERS = 500
"""With so many ways to deal the examples into steps, two shuffles seldom agree twice over."""


def largest_dropped(options: LoopOptions, layout: Layout) -> int:
    """Return the most rows that a last step may lack, or that `drop_last` may drop."""
    rows = options.per_device_train_batch_size * layout.dp
    if options.train_sampling_strategy == "batch_rebalance" or options.one_micro_batch:
        rows *= options.gradient_accumulation_steps
    # Each worker that reads a stream has a last batch of its own.
    workers = min(options.dataloader_num_workers, options.shards) if options.streaming else 1
    return rows * max(workers, 1) - 1


def planned(source: Source, options: LoopOptions) -> tuple[Spans, LoaderRun]:
    """Return the range of ids that marks each example, and a run to record the passes in."""
    policy = source.policy
    size = len(source.rows)
    layout = source.case.layout
    spans: Spans = [None] * size
    unmarked = set(range(size))
    for sequence in source.sequences[::-1]:  # A pair is known by its chosen side.
        kept = np.array(sequence.kept, np.int64)
        ids = source.tokens[kept[~source.special[kept]]].tolist()
        if ids and sequence.side != "rejected":
            spans[sequence.example] = (ids[0], ids[0] if policy.splits else ids[-1])
            if not sequence.droppable and policy.truncation_mode != "any":
                unmarked.discard(sequence.example)
    window = options.per_device_train_batch_size * options.gradient_accumulation_steps * layout.dp
    steps, rest = divmod(size - len(unmarked), window)
    orders = factorial(size - len(unmarked)) // prod(map(factorial, [*[window] * steps, rest]))
    return spans, LoaderRun(
        passes=[],
        # A packed row holds any number of examples, and a short dataset may go round many times.
        step_size=(largest_dropped(options, layout) + 1) * (size if options.packs else 1),
        shuffles=options.shuffles and not options.packs and orders >= ENOUGH_ORDERS,
        unmarked=tuple(sorted(unmarked)),
        accumulation=1 if options.one_micro_batch else options.gradient_accumulation_steps,
        max_steps=options.max_steps if options.max_steps > 0 else None,
    )
