"""Each command and Python entry point, beside a release. `make bench-release` runs this file."""

import compileall
import json
import os
import random
import shlex
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMIT = os.environ.get("BASELINE", "6b1902e")
TRAINERS = ("trl.sft", "trl.dpo", "trl.kto", "trl.reward", "transformers.trainer")
COLLATOR = "examples/collators.py:padding_free"
LOOP = "python examples/run/loop.py {model} {data}"
PREFLIGHT = "preflight --config examples/preflight/sft.yaml --data"

COMMANDS = {
    "list": ("list", 1),
    "explain": ("explain gradient-matches", 1),
    "check-small": (f"check {COLLATOR} --max-examples 20", 1),
    "check-large": (f"check {COLLATOR} --max-examples 2000", 1),
    **{f"default-{name}": (f"check {name}", 2) for name in TRAINERS},
    "shrinking-on-ranks": ("check trl.sft --layout sp=2 --with trl==1.10.0", 3),
    "matrix": ("matrix --out FILES/out", 1.5),
    "run-small": (f"run --set records=48 -- {LOOP}", 1),
    "run-large": (f"run --set records=960 -- {LOOP}", 1),
    "preflight-small": (f"{PREFLIGHT} FILES/small.jsonl", 1),
    "preflight-large": (f"{PREFLIGHT} FILES/large.jsonl", 1),
    "report-small": ("report FILES/small.json --html FILES/page.html", 1),
    "report-large": ("report FILES/large.json --html FILES/page.html", 1),
    "diff-small": ("diff FILES/small.json FILES/small.json", 1),
    "diff-large": ("diff FILES/large.json FILES/large.json", 1),
    "accept-small": ("accept FILES/small.json --known FILES/known.json --reason Meant.", 1),
    "accept-large": ("accept FILES/large.json --known FILES/known.json --reason Meant.", 1),
    "replay": (f"replay FILES/small.json --target {COLLATOR}", 1),
    "compare": ("compare trl.pack --old trl==0.29.1 --new trl==1.0.0 --out FILES/out", 1),
    "calls-small": ("calls examples/downstream --against trl==1.0.0", 1),
    "calls-large": ("calls megatron-bridge==0.4.2 --against megatron-core==0.18.0", 1),
}
"""Each command, and how many times as fast as the release it should be."""

BATCH = "ids = np.arange({0} * 2048).reshape({0}, 2048); batch = dict(input_ids=ids, labels=ids)"
CALLS = {
    "check": ("", f"seqcheck.check('{COLLATOR}')"),
    "check_batch-small": (BATCH.format(1), "[seqcheck.check_batch(batch) for _ in range(500)]"),
    "check_batch-large": (BATCH.format(512), "[seqcheck.check_batch(batch) for _ in range(20)]"),
}
"""What is prepared, and the calls that are timed."""


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    for source in (folder, ROOT):  # As an installation would.
        compileall.compile_dir(source / "seqcheck", quiet=1)
    return folder


@pytest.fixture(scope="module")
def files(earlier, tmp_path_factory):
    """A folder with records, and with reports that the release wrote, each small and large."""
    folder = tmp_path_factory.mktemp("files")
    python(earlier, "-m", "seqcheck", "check", COLLATOR, "--json", folder / "small.json")
    report = json.loads((folder / "small.json").read_text())
    results = [each | {"cell": f"cell-{n}"} for n in range(500) for each in report["results"]]
    (folder / "large.json").write_text(json.dumps(report | {"results": results}))
    draw = random.Random(0)
    words = (ROOT / "LICENSE").read_text().split()

    def turn(role):
        return [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(3, 30)))}]

    for name, count in (("small", 50), ("large", 20_000)):
        records = ({"prompt": turn("user"), "completion": turn("assistant")} for _ in range(count))
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder


def python(source, *words):
    """Run Python with the seqcheck in the folder `source`. Return its output and its wall time."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PYTHONPATH": str(source), "PATH": path}
    command = [sys.executable, *map(str, words)]
    began = time.perf_counter()
    done = subprocess.run(command, cwd=source, env=variables, capture_output=True, timeout=1800)
    # Exit 1 is for a finding.
    is_sound = done.returncode in (0, 1) and b"Traceback" not in done.stderr
    assert is_sound, (done.stdout + done.stderr).decode()
    return done.stdout.decode(), time.perf_counter() - began


def best_of_a_few(measure):
    """A quick measure is repeated, since its first run fills the caches."""
    first = measure()
    return min(first, measure(), measure()) if first < 3 else first


@pytest.mark.parametrize("name", COMMANDS)
def test_command(benchmark, record, earlier, files, name):
    line, target = COMMANDS[name]
    words = [word.replace("FILES", str(files)) for word in shlex.split(line)]

    def seconds(source):
        (files / "known.json").unlink(missing_ok=True)
        output, took = python(source, "-m", "seqcheck", *words)
        print(source.name, *(line for line in output.splitlines() if "values covered" in line))
        return took

    theirs = best_of_a_few(lambda: seconds(earlier))
    ours = benchmark.pedantic(best_of_a_few, (lambda: seconds(ROOT),), rounds=1)
    record(COMMIT, theirs, ours, target)


@pytest.mark.parametrize("name", CALLS)
def test_call(benchmark, record, earlier, name):
    prepare, call = CALLS[name]
    timing = f"print(min(timeit.repeat(lambda: {call}, number=1, repeat=2)))"
    program = f"import timeit, numpy as np, seqcheck\n{prepare}\n{timing}"

    def seconds(source):
        return float(python(source, "-c", program)[0])

    record(COMMIT, seconds(earlier), benchmark.pedantic(seconds, (ROOT,), rounds=1), 1)
