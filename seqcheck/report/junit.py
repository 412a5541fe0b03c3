"""A report as JUnit XML: one suite for each target and layout, and one test for each result."""

import re
from collections import Counter
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from seqcheck.core.explain import explain, releases, remark, status_word, subject, visible
from seqcheck.core.options import spell
from seqcheck.core.result import Result, error_result, group_by
from seqcheck.report import coverage
from seqcheck.report.overview import Overview

_TAGS = {"failed": "failure", "error": "error", "skipped": "skipped", "inconclusive": "skipped"}


def document(shown: Overview) -> str:
    results = list(shown.results)
    if shown.merged.exit_code == 2 and not any(r.status == "error" for r in results):
        # A file of skipped tests, or of none, would read as a success.
        results.append(error_result("seqcheck", "Nothing ran."))
    root = Element("testsuites", _totals(results), name="seqcheck")
    del root.attrib["skipped"]  # The xUnit schema, junit-10.xsd, allows it on a suite alone.
    names: Counter[tuple[str, str]] = Counter()
    for name, members in group_by(results, _suite_name).items():
        suite = SubElement(root, "testsuite", _totals(members), name=name)
        properties = SubElement(suite, "properties")
        for key, value in dict.fromkeys(pair for result in members for pair in _properties(result)):
            SubElement(properties, "property", name=visible(key), value=visible(value))
        for result in members:
            _test(suite, result, names, shown.replay(result))
    # Only a suite can hold output, so the last one holds that of the whole run.
    ending = f"{coverage.as_text(shown.merged)}\n{shown.verdict}"
    SubElement(root[-1], "system-out").text = ending.lstrip()
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'


def _suite_name(result: Result) -> str:
    return visible(f"{result.cell}: {subject(result)}" if result.cell else subject(result))


def _tag(result: Result) -> str | None:
    """Return the element that marks a test's outcome, or None for a pass or a warning.

    A known failure is an expected one, which JUnit calls skipped.
    """
    return "skipped" if result.known and result.status == "failed" else _TAGS.get(result.status)


def _totals(results: Sequence[Result]) -> dict[str, str]:
    tags = Counter(map(_tag, results))
    return {
        "tests": str(len(results)),
        "failures": str(tags["failure"]),
        "errors": str(tags["error"]),
        "skipped": str(tags["skipped"]),
        "time": "0",
    }


def _properties(result: Result) -> list[tuple[str, str]]:
    stand_ins = [("stand-in", stand_in) for stand_in in result.stand_ins]
    return [("device", result.device), *result.versions.items(), *stand_ins]


def _classname(result: Result) -> str:
    """Return a test's dotted class name. CI servers group by its parts, so none holds a dot."""
    ran = [*releases(result), str(result.layout), result.launcher or "", result.device]
    parts = ("seqcheck", result.cell, result.target, " ".join(ran))
    return ".".join(re.sub(r"[^\w=,-]+", "_", part) for part in parts if part)


def _test(
    suite: Element, result: Result, names: Counter[tuple[str, str]], replay: str | None
) -> None:
    when = spell(result.settings | result.trigger)
    name = visible(f"{result.rule}[{when}]" if when else result.rule)
    name += visible(f" ({result.link} not judged)") if result.link else ""
    key = (_classname(result), name)
    names[key] += 1
    # CI systems keep one result for each name.
    name += f" #{names[key]}" if names[key] > 1 else ""
    test = SubElement(suite, "testcase", classname=key[0], name=name, time="0")
    details = explain(result) + (f"\nReplay: {visible(replay)}" if replay else "")
    if tag := _tag(result):
        message = f"Known: {result.reason}" if result.known else result.message.partition("\n")[0]
        message = (message or status_word(result).capitalize()) + remark(result)
        SubElement(test, tag, message=visible(message), type=visible(result.rule)).text = details
    elif result.status == "warned" or result.stale:
        SubElement(test, "system-out").text = details
