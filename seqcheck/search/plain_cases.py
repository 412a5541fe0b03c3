"""The cases that a slow search starts with, in which nearly every option has its default."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.example_shapes import examples_of
from seqcheck.core.options import Option, unique
from seqcheck.core.spec import TargetSpec


def each_option_alone(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value]
) -> Iterator[Case]:
    """Loaders as most people set them up: each kind with fewer examples than ranks, and each option
    with enough for an order to show. Of any other target, the unusual options, those that are
    crossed with few, and the comparisons that need a second option.

    Drawn cases cross so many options that they seldom leave a plain path in use.
    """
    kind, most = spec.inputs.kinds[0], spec.inputs.sampler_examples
    gates = {name for option in spec.options for name in option.needs}
    tries: list[tuple[Option, tuple[Example, ...]]]
    if most:
        tries = [
            (o, (Example(completion=1),)) for o in spec.options if o.name in gates and not o.needs
        ]
        tries += [(option, (Example(completion=1, copies=most - 1),)) for option in spec.options]
    else:
        rows = tuple(examples_of(kind, (length,))[0] for length in range(2, 10))
        tries = [(o, rows) for o in spec.options if o.unusual or (o.neutral and o.needs)]
        tries += [(option, rows[:3]) for option in spec.options if option.crossed_with]
        if spec.inputs.batch_options and template.layout.dp > 1:
            # Too few cases run on ranks to cover the pairs, so each other path comes first.
            paths = (
                o for o in spec.options if o.name in gates and o.default is False and not o.slow
            )
            tries += [(option, rows) for option in paths]
    for option, examples in tries:
        needed = {name: allowed[0] for name, allowed in option.needs.items()}
        if spec.lacks(replace(template, kind=kind, options=needed)):
            continue
        formats = [{"format": each} for each in option.needs.get("format", ())] or [{}]
        values = unique(*option.choices)[1:] if option.name not in fixed else ()
        for value, form in product(values, formats):
            options = {**needed, **form, option.name: value, **fixed}
            case = spec.normalise(replace(template, kind=kind, examples=examples, options=options))
            if option.name in case.options:
                yield case


def plain_tails(spec: TargetSpec, template: Case, fixed: Mapping[str, Value]) -> Iterator[Case]:
    """Each batch size with each accumulation, on one row more than a batch and than a window.
    Options that stream, drop or stop early would hide how such an epoch ends."""
    kind, names = spec.inputs.kinds[0], spec.inputs.batch_options
    choices = {option.name: unique(*option.choices) for option in spec.options}
    sizes: Any = ((fixed[name],) if name in fixed else choices[name] for name in names)
    for batch, accumulation in product(*sizes) if len(names) == 2 else ():
        options = {**dict(zip(names, (batch, accumulation), strict=True)), **fixed}
        for rows in (batch + 1, batch * accumulation + 1) if accumulation > 1 else ():
            examples = tuple(examples_of(kind, (2 + row % 3,))[0] for row in range(rows))
            yield spec.normalise(replace(template, kind=kind, examples=examples, options=options))
