"""`seqcheck report`: the stored format, and the HTML, Markdown and JUnit forms."""

import json
import re
import shlex
from dataclasses import fields, replace
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from browser import chromium, show
from markdown_it import MarkdownIt
from verdicts import ROOT

from seqcheck import Case, Example, Layout, Report, Result
from seqcheck.cli import seqcheck
from seqcheck.core.data_summary import DataSummary, Span, View
from seqcheck.core.result import Line

QUICK = ("--max-examples=9", "--set=container=list")
STORED = ROOT / "tests/data/report-schema-1.json"
SCHEMA = json.loads((ROOT / "seqcheck/report.schema.json").read_text())
HOSTILE = '<img src=x onerror="document.title=1"> ]]> | ``` [a](b) @all \x1b[31m\x00\ud800 é'
AS_TEXT = HOSTILE.replace("\x1b", r"\x1b").replace("\x00", r"\x00").replace("\ud800", r"\ud800")


def hostile(path):
    """A report with that text in every field that holds any."""
    text, options = HOSTILE, {HOSTILE: HOSTILE}
    result = Result(
        **dict.fromkeys(
            ("target", "rule", "launcher", "backend", "device", "cell", "reason"), text
        ),
        **dict.fromkeys(("versions", "settings", "trigger"), options),
        status="failed",
        message=f"{text}\n```\n# {text}",
        stand_ins=(text,),
        pins=(text,),
        table=(Line(label=text, cells=(text,), marks=(0,)),),
        witness=Case(examples=(Example(completion=1),)),
        rows=(3, 7),
    )
    view = View(title=text, spans=(Span(role="cut", tokens=1, text=text),))
    Report(results=(result,), data=DataSummary(records=9, views=(view,))).save(path)
    return path


def test_a_stored_schema_1_report_still_opens():
    report = Report.load(STORED)
    assert [(r.rule, r.layout) for r in report.failures] == [
        ("no-cross-document-target", Layout()),
        ("shards-reassemble", Layout(cp=2)),
    ]
    assert report.failures[0].witness.examples == (Example(completion=1),) * 2


def test_the_schema_describes_what_is_written(cli):
    cli("check", f"{ROOT}/examples/collators.py:padding_free", *QUICK, "--json", "r")
    jsonschema.Draft202012Validator.check_schema(SCHEMA)
    for path in (Path("r"), STORED, hostile(Path("h"))):
        jsonschema.validate(json.loads(path.read_text()), SCHEMA)
    described = {Report: SCHEMA} | {
        kind: SCHEMA["$defs"][kind.__name__.lower()]
        for kind in (Result, Case, Example, Layout, Line)
    }
    for kind, part in described.items():
        written = {field.name.lstrip("_") for field in fields(kind)} - {"private"}
        written |= {"verdict"} if kind is Report else set()
        assert written == part["properties"].keys()


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('"schema": 1', '"schema": 2', "Upgrade seqcheck"),
        ('"schema": 1', '"schema": "2"', "not a seqcheck report"),
        ('"results"', '"runs"', "not a seqcheck report"),
        ('"failed"', '"broken"', "results.1.status"),
        ('"cp": 2', '"cp": 0', "from 1 up"),
        ('"completion": 1', '"completion": -1', "cannot be negative"),
    ],
)
def test_the_schema_and_every_command_refuse_a_foreign_report(cli, old, new, says):
    text = STORED.read_text().replace(old, new)
    Path("r.json").write_text(text)
    assert not jsonschema.Draft202012Validator(SCHEMA).is_valid(json.loads(text))
    for words in (
        ["report", STORED, "r.json", "--html", "r.html"],
        ["diff", STORED, "r.json"],
        ["bisect", "r.json", "--package", "trl", "--good", 1, "--bad", 2],
        ["script", "r.json"],
    ):
        done = cli(*words)
        assert (done.exit_code, says in done.output) == (2, True)
    assert list(Path().iterdir()) == [Path("r.json")]


def test_a_report_that_was_cut_short_is_refused(cli):
    Path("r.json").write_text(STORED.read_text()[:900])
    done = cli("report", "r.json")
    assert (done.exit_code, "cut short" in done.output) == (2, True)


def test_no_output_replaces_a_report(cli):
    Path("r.json").write_text(STORED.read_text())
    assert cli("report", "r.json", "--html", "./r.json").exit_code == 2
    assert Path("r.json").read_text() == STORED.read_text()


def test_junit_counts_each_result_once(cli):
    Path("copy.json").write_text(STORED.read_text())
    assert cli("report", STORED, "copy.json", "--junit", "r.xml").exit_code == 1
    root = ElementTree.parse("r.xml").getroot()
    tests = root.findall("testsuite/testcase")
    assert len({(t.get("classname"), t.get("name")) for t in tests}) == len(tests) == 7
    # CI servers make a package and a class of the dotted parts.
    assert all(re.fullmatch(r"seqcheck(\.[\w=,-]+){2,3}", t.get("classname")) for t in tests)
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == [*"720", None]
    assert sum(int(suite.get("skipped")) for suite in root) == 2
    assert "predicts   b0" in root.find(".//failure").text


def test_junit_of_a_run_that_checked_nothing_is_no_success(cli):
    Report(results=(Result(target="t", rule="pure", status="skipped"),)).save("r.json")
    assert cli("report", "r.json", "--junit", "r.xml").exit_code == 2
    assert ElementTree.parse("r.xml").getroot().get("errors") == "1"


def test_text_stays_text_in_junit_and_markdown(cli):
    cli("report", hostile("r.json"), "--junit", "r.xml", "--markdown", "r.md")
    Report(results=()).save("none.json")
    cli("diff", "none.json", "r.json", "--markdown", "d.md")
    assert ElementTree.parse("r.xml").find(".//failure").get("message") == AS_TEXT
    for name in ("r.md", "d.md"):
        blocks = MarkdownIt().enable("table").parse(Path(name).read_text())
        parts = [part for block in blocks for part in block.children or [block]]
        holding = {
            part.type for part in parts if "onerror" in part.content or "@all" in part.content
        }
        assert holding == {"code_inline", "fence"}
        assert AS_TEXT in [part.content for part in parts]


def test_markdown_fits_a_pull_request_comment(cli):
    many = [
        Result(target=f"t{n}", rule="pure", status="failed", message="x" * 900) for n in range(200)
    ]
    Report(results=tuple(many)).save("r.json")
    cli("report", "r.json", "--markdown", "r.md")
    text = Path("r.md").read_text()
    assert text.startswith("## seqcheck: FAILED. Found 200 failures") and "did not fit" in text
    assert len(text) < 65_536


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as driver:
        yield driver


def texts(browser, selector):
    return [element.text for element in browser.find_elements("css selector", selector)]


def test_the_page_leads_from_the_verdict_to_a_command_that_works(cli, browser):
    target = f"{ROOT}/examples/collators.py:padding_free"
    cli("check", target, *QUICK, "--json", "my report.json")
    cli("report", "my report.json", STORED, "--html", "r.html")
    show(browser, Path("r.html"))
    assert browser.find_element("tag name", "body").text.startswith("FAILED. Found 3 failures")
    assert texts(browser, "h2")[:2] == ["Findings", "Releases and layouts"]
    assert texts(browser, "#grid thead th") == ["1 rank", "cp=2"]
    assert {"megatron-core 0.18.0", "megatron-core 0.17.1"} <= {*texts(browser, "#grid th span")}
    assert texts(browser, "#witnesses span + span")[-1] == (
        "found in megatron-core 0.18.0, passed in megatron-core 0.17.1"
    )
    assert texts(browser, ".tokens .rank th") == ["rank 0", "rank 1"]
    first, second = browser.find_elements("css selector", ".tokens .token")[:2]
    assert (first.text, second.text) == ("a0", "b0")
    assert len({token.value_of_css_property("background-color") for token in (first, second)}) == 2

    browser.find_element("css selector", "#grid a.failed").click()
    assert len(texts(browser, ".finding.failed:target")) == 1
    (known,) = texts(browser, ".finding.known")
    assert "does not bind" in known and "fake Triton" not in known
    browser.find_element("css selector", ".known summary").click()
    assert "fake Triton" in texts(browser, ".finding.known")[0]

    replayed = cli(*shlex.split(texts(browser, ".failed .command")[0])[1:])
    assert (replayed.exit_code, replayed.output.count("FAILED ")) == (1, 1)


_LOWEST_CONTRAST = """
const canvas = document.createElement("canvas").getContext("2d", {willReadFrequently: true});
const light = colours => {
  for (canvas.fillStyle of colours) canvas.fillRect(0, 0, 1, 1);
  const pixel = [...canvas.getImageData(0, 0, 1, 1).data];
  const [r, g, b] = pixel.map(v => ((v / 255 + .055) / 1.055) ** 2.4);
  return .2126 * r + .7152 * g + .0722 * b + .05;
};
const behind = e => e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : [];
const ratios = [...document.querySelectorAll("main *")].filter(e => e.innerText).map(e => {
  const [ink, paper] = [light([getComputedStyle(e).color]), light(behind(e))];
  return Math.max(ink / paper, paper / ink);
});
return [Math.min(...ratios), light(behind(document.body))];
"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_page_is_legible_on_a_phone_in(cli, browser, scheme):
    cli("report", STORED, "--html", "r.html")
    show(browser, Path("r.html"), scheme, width=380)
    contrast, paper = browser.execute_script(_LOWEST_CONTRAST)
    assert contrast >= 4.5
    assert (paper > 0.5) == (scheme == "light")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize("layouts", [12, 40])
def test_a_wide_matrix_fits_the_page_and_keeps_every_cell(cli, browser, layouts):
    found = Report.load(STORED).failures[0]
    results = [
        replace(
            found,
            cell=f"{'long' * 30}-{n}-{release}",
            layout=Layout(tp=2, pp=n + 1),
            pins=(f"accelerate==1.{release}.0",),
        )
        for n in range(layouts)
        for release in (10, 9)
    ]
    Report(results=tuple(results)).save("r.json")
    cli("report", "r.json", "--html", "r.html")
    for width in (1280, 400):
        show(browser, Path("r.html"), width=width)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert len(browser.find_elements("css selector", "#grid .mark")) == len(results)
    assert len(browser.find_elements("css selector", ".finding")) == 1
    assert [row.split()[-1] for row in texts(browser, "#grid tbody th")] == ["1.9.0", "1.10.0"]


def test_text_stays_text_in_the_page_which_loads_nothing(cli, browser):
    cli("report", hostile("r.json"), "--html", "r.html")
    show(browser, Path("r.html"))
    assert browser.find_elements("css selector", "img, script") == []
    for selector in (".message", ".tokens td", "dd li", "#data .text .cut[title]"):
        assert texts(browser, selector) == [AS_TEXT]
    assert "3, 7" in texts(browser, "dd")
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []
    assert browser.get_log("browser") == []


def test_the_example_workflow_uses_commands_that_exist():
    jobs = yaml.safe_load((ROOT / "examples/github-workflow.yml").read_text())["jobs"].values()
    runs = [shlex.split(step.get("run", "-")) for job in jobs for step in job["steps"]]
    used = [words[1:] for words in runs if words[0] == "seqcheck"]
    assert [words[0] for words in used] == ["run", "report", "compare", "calls", "report"]
    for name, *arguments in used:
        seqcheck.get_command(None, name).make_context(name, arguments)
