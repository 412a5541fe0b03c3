"""Standalone scripts are run: each fails where its finding shows, and passes where it does not."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest
import verdicts
from collators import TWINS
from verdicts import ROOT

from seqcheck import Case, Example, Layout, Report, Result, check
from seqcheck.core import known_findings
from seqcheck.core.errors import Unsupported
from seqcheck.environments.building import environment
from seqcheck.scripts import making, pasting, writing
from seqcheck.scripts.making import assertion
from seqcheck.scripts.pasting import Name, Paster
from seqcheck.scripts.writing import PastedCall, literal
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.trials import Trials
from seqcheck.targets import catalogue
from seqcheck.targets.driver import Job
from seqcheck.targets.megatron.jobs import megatron_setup
from seqcheck.targets.recipe import RecipeDriver, Record, pretence
from seqcheck.trace.run import Run

LONG = pytest.mark.long
KNOWN = known_findings.load(ROOT / "properties/known-findings.json")
ROWS = tuple(Example(prompt=p, completion=c) for p, c in ((1, 4), (2, 1), (1, 2), (1, 6)))
PAIRS = tuple(Example(prompt=1, completion=c, rejected=r) for c, r in ((4, 2), (1, 3), (6, 1)))


def finding(entry):
    fields = {name: getattr(entry, name) for name in ("target", "rule", "cause", "witness")}
    return Result(status="failed", **fields)


def run_here(text, tmp_path):
    """In this process, which has imported the libraries already."""
    assert not re.search("seqcheck", text)
    (tmp_path / "script.py").write_text(text)
    with patch("tempfile.tempdir", str(tmp_path)):
        runpy.run_path(str(tmp_path / "script.py"))


@pytest.fixture(scope="module")
def session():
    with Session() as session:
        yield session


def test_every_library_target_has_a_recipe():
    drivers = [target.load for target in catalogue.built_ins().values() if target.libraries]
    assert len(drivers) > 10 and all(issubclass(driver, RecipeDriver) for driver in drivers)


def pasted_functions():
    """Whatever takes a `record`, the stand-ins, and the measures."""
    for call in (pretence(has_limits=False), *megatron_setup(Layout(cp=2), for_models=True)):
        yield Name(call.module, call.name)
    yield Name("seqcheck.stand_ins.transformers_flash", "use_plain_flash_kernels")
    rules = "".join(path.read_text() for path in (ROOT / "seqcheck/rules").glob("*.py"))
    more = ("shape", "dtype", "compared steps")
    for quantity in {*re.findall(r'measuring\(\s*"(.*?)"', rules), *more} - {"crash"}:
        yield Name("seqcheck.scripts.measures", quantity.replace(" ", "_"))
    for path in (ROOT / "seqcheck/targets").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for name in re.findall(r"(?m)^def (\w+)\(\s*record: Record", path.read_text()):
            yield Name(module, name)


def test_every_recipe_stand_in_and_measure_pastes(tmp_path):
    functions = list(pasted_functions())
    assert len(functions) > 50
    for function in functions:
        # The pretended GPU shares a script's names with each of the others.
        text = writing.script("", {}, [pretence(has_limits=False)], {"ranks": function}, "")
        assert not re.search(r"(from|import) (seqcheck|\.)", text), function
        (tmp_path / f"{'_'.join(function)}.py").write_text(text)
    undefined = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F811,F82", tmp_path]
    done = subprocess.run(undefined, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout


def test_no_recipe_and_measure_give_one_name_two_meanings():
    functions = set(pasted_functions())
    recipes = {each for each in functions if each.module.startswith("seqcheck.targets")}
    shared = [*functions - recipes, Name("seqcheck.scripts.running", "run_on_ranks")]
    for recipe in recipes:
        Paster(reserved=("ranks", "found", "expected", "due")).paste(recipe, *shared)


SIZES = """
import missing_library
LIMIT: int = 3
Rows = list[int]
def size(rows: Rows, extra: int = 1) -> int:
    return min(len(rows), LIMIT) + extra
def unused():
    return missing_library
"""
RECIPE = """
from dataclasses import dataclass
from seqcheck.sizes import size
LIMIT = 10
Rows = list[int]
@dataclass
class Total:
    value: int
def recipe(rows: Rows) -> int:
    from seqcheck.sizes import (
        LIMIT,
    )
    total: int = size(rows)
    return Total(total + LIMIT).value
def crowded(rows):
    return size(rows) + LIMIT
"""


def test_pasting_follows_imports_and_refuses_a_clash(tmp_path, monkeypatch):
    files = {"seqcheck.sizes": SIZES, "seqcheck.recipe": RECIPE}
    for module, text in files.items():
        path = tmp_path / f"{module.replace('.', '/')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    monkeypatch.setattr(pasting, "ROOT", tmp_path)
    recipe = PastedCall(Name("seqcheck.recipe", "recipe"), ([0] * 5,), {})
    run_here(writing.script("", {}, [], {"found": recipe}, "assert found == 7"), tmp_path)
    with pytest.raises(Unsupported, match="LIMIT would mean two things"):
        Paster().paste(Name("seqcheck.recipe", "crowded"))


def test_literals_read_back():
    value = {"a\"'\n\\": [*range(5, 900), *[-100] * 50, 3], "b": [([1], [2])] * 40, "c": (None,)}
    assert eval(literal(value)) == value and len(literal(value)) < 800


def test_the_command_writes_a_script_and_runs_it(cli):
    (left,) = [entry for entry in KNOWN if entry.target == "transformers.collators"]
    own = Result(target="mine.py:collate", rule="pure", status="failed", witness=left.witness)
    Report(results=(own, finding(left))).save("r.json")
    done = cli("script", "r.json", "--out", ".")
    assert done.exit_code == 2 and "No script. It is not in a library" in done.output
    assert "finding_2_padding_unsupervised.py shows it. AssertionError" in done.output
    text = Path("finding_2_padding_unsupervised.py").read_text()
    assert "DataCollatorForSeq2Seq" in text and "tiny_model" not in text, "only what it uses"


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(entry, marks=[] if entry.target in ("trl.sft", "trl.pack") else LONG)
        for entry in sorted(KNOWN, key=lambda entry: entry.target)
        if entry.layout == Layout()
    ],
    ids=lambda entry: f"{entry.target}-{entry.rule}",
)
def test_each_current_finding_has_a_script_that_shows_it(session, entry, tmp_path):
    script = making.make(session, finding(entry), ())
    with pytest.raises(Exception) as raised:
        run_here(script.text, tmp_path)
    assert re.search(script.fails_with, raised.typename)


def asserted(run, violation, observations):
    """A script that asserts what the violation expected, of these batches and passes."""
    ranks = [
        writing.call(
            Record,
            collated=[snapshot.arrays for snapshot in seen.collated],
            loader_passes=[vars(one) for one in seen.loading.passes] if seen.loading else [],
        )
        for seen in observations
    ]
    found, last_lines = assertion(run, violation, None)
    return writing.script("", {}, [], {"ranks": ranks, "found": found}, last_lines)


# These faults show in no one batch's values, or are in a dense mask, or need sides to be joined.
UNMEASURED = """no_cache_by_shape leaves_its_rows_alone owns_its_output ignores_other_keys
truncates_first additive_dense_mask inverted_dense_mask a_separate_prompt_padded_left
one_row_is_still_a_batch"""


def judged_twins(name):
    """The wrong collator's run and violation, and what its twin gives on the same case."""
    factory, rule, kind = TWINS[name]
    settings = {"wrong": True}
    found = verdicts.finding(check(factory, kind=kind, settings=settings, max_examples=80), rule)
    wrong, right = found.witness, found.witness.with_options({"wrong": False})
    given = GivenTarget(factory)
    job = Job(target=given.name, kind=kind, settings=settings)
    with Session() as session, session.runner(job, given) as runner:
        violation = Trials(runner).of(wrong).violations(rule)[0]
        return Run(wrong, runner.run(wrong)), violation, runner.run(right)


@LONG
@pytest.mark.parametrize("name", [name for name in TWINS if name not in UNMEASURED.split()])
def test_an_assertion_fails_on_a_wrong_collator_and_holds_of_its_twin(name, tmp_path):
    run, violation, sound = judged_twins(name)
    with pytest.raises(AssertionError):
        run_here(asserted(run, violation, run.observations), tmp_path)
    run_here(asserted(run, violation, sound), tmp_path)


@LONG
def test_a_finding_with_nothing_to_measure_gets_no_script():
    run, violation, _ = judged_twins("one_row_is_still_a_batch")
    with pytest.raises(Unsupported, match="does not say what to measure"):
        asserted(run, violation, run.observations)


SAMPLES = (Example(completion=1, copies=10),)
FIXED = [
    ("trl.pack", "tokens-conserved", "trl==1.13.0", "1.14.0",
     "dp=1", ROWS, {"strategy": "wrapped", "map_batch_size": 1}),
    ("trl.sft", "pad-id-irrelevant", "trl==0.16.0", "0.16.1",
     "dp=1", ROWS, {"pad_token_id": "eos"}),
    ("trl.dpo", "truncation-per-example", "trl==0.17.0", "0.18.0",
     "dp=1", PAIRS, {"max_length": 3, "truncation_mode": "keep_end"}),
    ("transformers.trainer", "gradient-matches", "transformers==4.45.2", "4.46.1",
     "dp=1", ROWS, {"gradient_accumulation_steps": 2}),
    ("accelerate.loader", "resume-is-suffix", "accelerate==1.14.0", "1.15.0",
     "dp=2", SAMPLES, {"sampler": "random", "use_seedable_sampler": True}),
    ("accelerate.loader", "resume-is-suffix", "accelerate==1.12.0", "1.13.0",
     "dp=2", SAMPLES, {"use_stateful_dataloader": True}),
    ("transformers.trainer", "resume-is-suffix", "transformers==4.57.6", "5.0.0",
     "dp=1", SAMPLES, {"resume_from_checkpoint": True}),
    ("deepspeed.ulysses", "epoch-complete", "deepspeed==0.17.4", "0.17.5",
     "sp=2", ROWS, {"epochs": 2}),
    ("megatron.dataset", "pad-id-irrelevant", "megatron-core==0.15.3", "0.16.0",
     "dp=1", (Example(completion=2),), {"pad_token_id": "eos"}),
    ("accelerate.parallel", "no-crash", "accelerate==1.12.0", "1.13.0", "cp=2", ROWS, {}),
    ("megatron.batch", "replicas-agree", "megatron-core==0.17.1", None,
     "tp=2,pp=2", ROWS, {"mode": "sft"}),
    ("megatron.batch", "call-compatible", "megatron-core==0.18.0", "0.17.1",
     "dp=1", (), {"call": "megatron-bridge 0.3.0 to 0.4.2"}),
    ("megatron.dataset", "pure", "megatron-core==0.20.1", "0.21.0", "dp=1", ROWS, {"reused": True}),
    ("megatron.batch", "layout-matches-metadata", "megatron-core==0.18.0", "0.19.2",
     "pp=2", (Example(completion=2),) * 2, {"mode": "sft", "micro_batch_size": 2}),
    ("megatron.train", "gradient-matches", "megatron-core==0.20.1", "0.21.0",
     "cp=2", ROWS, {"mode": "sft", "mtp": "last"}),
    ("megatron.train", "gradient-matches", "megatron-core==0.21.0", None,
     "cp=2", ROWS, {"mode": "sft", "calculate_per_token_loss": False}),
    ("megatron.train", "collectives-match", "megatron-core==0.21.0", None,
     "pp=2", ROWS, {"mode": "sft", "micro_batch_size": 2}),
    ("deepspeed.ulysses", "positions-correct", "deepspeed==0.18.2", None,
     "sp=2", ROWS, {"position_ids": False}),
]  # fmt: skip


@LONG
@pytest.mark.parametrize("fault", FIXED, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_a_script_fails_on_the_bad_release_and_passes_on_the_good(cli, fault):
    """`good` is None where the fix refuses the input, has moved the function, or is not out."""
    target, rule, pin, good, layout, examples, options = fault
    kind, layout = "preference" if examples is PAIRS else "sft", Layout.parse(layout)
    witness = Case(examples=examples, kind=kind, options=options, layout=layout)
    result = Result(target=target, rule=rule, status="failed", trigger=options, witness=witness)
    Report(results=(result,)).save("r.json")
    done = cli("script", "r.json", "--with", pin, "--out", ".")
    assert done.exit_code == 0, done.output
    if good:
        pins = (f"{pin.partition('==')[0]}=={good}",)
        place = environment(pins, GivenTarget(target).libraries(layout), print)
        code, output = making.run_script(next(Path().glob("*.py")), place)
        assert code == 0, output
