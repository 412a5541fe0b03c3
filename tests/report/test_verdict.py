"""The verdict, and the lines before it on what was not covered."""

import json
import re
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from seqcheck import Report, Result
from seqcheck.core.data_summary import DataSummary
from seqcheck.core.report import unfinished
from seqcheck.core.result import COMMAND, IN_PART, NOT_JUDGED, NOT_TRIED
from seqcheck.report import data_summary, terminal

PASSED = Result(target="python loop.py", rule="pure", status="passed", cases=1, kind=COMMAND)
WARNED = replace(PASSED, status="warned", message="Odd.")
FAILED = replace(PASSED, status="failed", message="Wrong.")
ERROR = replace(PASSED, status="error", message="It crashed.")
NO_STEP = "No optimizer step was seen. Let it take one."
GRADIENT = replace(
    ERROR, rule="gradient-matches", cause=NOT_JUDGED, link="gradient", message=NO_STEP
)
UPDATE = replace(GRADIENT, rule="replicas-agree", link="update")
RECORDS = replace(GRADIENT, status="skipped", link="records", message="Put {data} in the command.")
REFUSED = replace(
    PASSED, status="skipped", cause=NOT_TRIED, message="It refused tool turns.\nValueError: role"
)


def printed(capsys, *results):
    terminal.show_report(Report(results=results))
    return capsys.readouterr().out.splitlines()


def assert_every_format_says(cli, report, verdict, colour):
    report.save("r.json")
    written = cli("report", "r.json", "--html=r.html", "--markdown=r.md", "--junit=r.xml")
    assert written.output.splitlines()[-1] == verdict
    assert cli("report", "r.json").stdout.splitlines()[-1] == verdict
    page = Path("r.html").read_text()
    assert re.sub("</?span>", "", re.search("<h1>(.*)</h1>", page)[1]) == verdict
    assert f'class="verdict {colour}"' in page
    assert Path("r.md").read_text().startswith(f"## seqcheck: {verdict}\n")
    assert ElementTree.parse("r.xml").getroot()[-1][-1].text.splitlines()[-1] == verdict
    assert json.loads(Path("r.json").read_text())["verdict"] == verdict.partition(".")[0]
    assert written.exit_code == {"failed": 1, "error": 2}.get(colour, 0)


@pytest.mark.parametrize(
    ("results", "verdict", "colour"),
    [
        ([PASSED], "PASSED. Nothing failed.", "passed"),
        ([replace(WARNED, known=True)], "PASSED. Nothing failed.", "passed"),
        ([replace(FAILED, known=True)], "PASSED. No new failures.", "passed"),
        ([PASSED, RECORDS], "PASSED. Nothing failed. The records were not judged.", "passed"),
        ([WARNED], "REVIEW. Read 1 warning.", "warned"),
        ([FAILED, WARNED], "FAILED. Found 1 failure.", "failed"),
        ([FAILED, ERROR], "FAILED. Found 1 failure. Could not check: 1 error.", "failed"),
        ([FAILED, UPDATE], "FAILED. Found 1 failure. The update was not judged.", "failed"),
        ([], "INCOMPLETE. Could not check: nothing ran.", "error"),
        ([WARNED, ERROR], "INCOMPLETE. Could not check: 1 error.", "error"),
        ([PASSED, unfinished("t")], "INCOMPLETE. Unfinished: 1 check with no result.", "error"),
        (
            [PASSED, UPDATE, GRADIENT],
            "INCOMPLETE. The gradient and the update were not judged.",
            "error",
        ),
        (
            [replace(PASSED, cell="a"), replace(GRADIENT, cell="b")],
            "INCOMPLETE. The gradient was not judged in 1 cell.",
            "error",
        ),
    ],
)
def test_every_format_gives_one_verdict(cli, results, verdict, colour):
    assert_every_format_says(cli, Report(results=tuple(results)), verdict, colour)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (PASSED, "READY. Nothing failed or warned."),
        (WARNED, "REVIEW. Read 1 warning before you launch."),
        (FAILED, "DO NOT LAUNCH. Fix 1 failure, then run this again."),
        (ERROR, "NOT CHECKED. Part of the job could not be checked here."),
    ],
)
def test_a_preflight_has_its_own_words_in_every_format(cli, capsys, result, verdict):
    report = Report(results=(replace(result, unvaried=("bf16",)),), data=DataSummary(records=0))
    data_summary.show(report, report.data)
    first, *middle, last = capsys.readouterr().out.splitlines()
    assert first == last == verdict
    assert_every_format_says(cli, report, verdict, result.status)
    assert "--set" not in "".join(middle) + Path("r.html").read_text()


def test_a_commands_gaps_are_one_list_with_each_message_once(capsys):
    passed = replace(PASSED, stand_ins=("no GPU",), readings=("4 records in a step",))
    in_part = replace(REFUSED, cause=IN_PART, message="Some ranks were not seen.")
    no_remedy = replace(PASSED, rule="positions-correct", status="inconclusive")
    same_reason = replace(no_remedy, rule="gradient-matches", message=NO_STEP)
    lines = printed(capsys, in_part, REFUSED, no_remedy, same_reason, UPDATE, GRADIENT, passed)
    assert lines[1:] == [
        "  read: 4 records in a step",
        "  stand-in: no GPU",
        "Not covered:",
        f"  - not judged: the gradient, the update. {NO_STEP}",
        "  - It refused tool turns.",
        "  - judged in part: pure. Some ranks were not seen.",
        "INCOMPLETE. The gradient and the update were not judged.",
    ]


def test_further_gaps_and_their_detail_are_left_to_the_report(cli, capsys):
    many = [replace(REFUSED, message=f"It refused shape {n}.\nError {n}") for n in range(9)]
    results = (PASSED, *many, GRADIENT)
    gaps = [line for line in printed(capsys, *results) if line.startswith("  - ")]
    assert len(gaps) == terminal.MOST_GAPS
    assert NO_STEP in gaps[0] and gaps[-1].startswith("  - And 6 more")
    Report(results=results).save("r.json")
    cli("report", "r.json", "--html=r.html", "--markdown=r.md")
    for text in (cli("report", "r.json").output, *map(Path.read_text, Path().glob("r.[hm]*"))):
        assert [text.count(part) for part in ("shape 8", "Error 8", NO_STEP)] == [1, 1, 1]


def test_a_gap_names_its_targets_unless_all_have_it(capsys):
    one = replace(PASSED, target="trl.sft", unvaried=("bf16",), unread=("logps",))
    two = replace(one, target="my.py:collate")
    gaps = [line.partition(". ")[0] for line in printed(capsys, one, two) if "  - " in line]
    assert gaps == ["  - not read in my.py:collate: logps", "  - never varied: bf16"]


def test_an_assertion_gives_a_shared_reason_once():
    with pytest.raises(AssertionError) as raised:
        Report(
            results=(FAILED, GRADIENT, UPDATE, replace(RECORDS, status="error"))
        ).raise_for_failures()
    assert (str(raised.value).count(NO_STEP), RECORDS.message in str(raised.value)) == (1, True)
