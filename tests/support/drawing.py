"""The cases of a search, drawn without running any."""

from itertools import islice

from seqcheck.search.generate import Cases


def drawn(spec, template, fixed, count, seed):
    """Return the cases that a search would draw first, if every case ran to its end."""
    cases = Cases(spec, template, fixed, count, seed)
    found = []
    for case in islice(cases, count):
        cases.pairs.cover(case)
        found.append(case)
    return found
