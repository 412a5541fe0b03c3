"""Writes trl-changes.md: what `trl sft` and `trl dpo` train otherwise at each minor release.

Each release's report is kept in seqcheck-results/trl-changes, so a second run adds only new ones.
"""

import json
import random
import sys
from itertools import pairwise
from pathlib import Path

from packaging.version import Version

import seqcheck
from seqcheck.environments import releases
from seqcheck.trace.vocabulary import FIRST_TRACED, word
from seqcheck.upgrades.what_changed import changes_between

FIRST = Version("0.15.0")
PAGE = Path(__file__).with_name("trl-changes.md")
REPORTS = Path("seqcheck-results/trl-changes")
MARK = "<!-- `make trl-changes` writes all that follows. -->\n"
LONG = {3: (1200, 40), 11: (700, 500), 20: (30, 1300)}
"""The prompt's and the answer's length in the records that pass the default limit of 1,024."""


def write_data(kind: str) -> Path:
    generator = random.Random(0)

    def text(length: int) -> str:
        return "".join(f" {word(generator.randrange(FIRST_TRACED, 400))}" for _ in range(length))

    records = []
    for number in range(32):
        prompt, answer = LONG.get(number, (generator.randint(10, 30), generator.randint(10, 40)))
        sides = ["completion"] if kind == "sft" else ["chosen", "rejected"]
        answers = {side: text(answer + place) for place, side in enumerate(sides)}
        records.append({"prompt": text(prompt).strip(), **answers})
    folder = REPORTS / kind
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return folder


def report_of(kind: str, release: Version) -> seqcheck.Report:
    path = REPORTS / f"{kind}-{release}.json"
    if not path.exists():
        print(f"trl {kind} on {release}", file=sys.stderr)
        command = (
            f"trl {kind} --model_name_or_path {{model}} --dataset_name {write_data(kind)} "
            "--output_dir {output} --use_cpu --report_to none --num_train_epochs 1 "
            "--gradient_accumulation_steps 2"
        )
        settings = {"loss": "any"} if kind == "dpo" else {}
        seqcheck.run(command, pins=f"trl=={release}", settings=settings, reruns=False).save(path)
    return seqcheck.Report.load(path)


def minor_releases() -> list[Version]:
    """Return the first release of each minor version."""
    newest = Version(releases.pinned("trl").partition("==")[2])
    firsts: dict[tuple[int, int], Version] = {}
    for release in releases.between("trl", FIRST, newest):
        firsts.setdefault((release.major, release.minor), release)
    return list(firsts.values())


def section(kind: str) -> str:
    reports = {release: report_of(kind, release) for release in minor_releases()}
    ran = [release for release, report in reports.items() if report.trained]
    lines = [f"## trl {kind}", "", "| From | To | What changed |", "|---|---|---|"]
    same = []
    for old, new in pairwise(ran):
        changes = changes_between(reports[old], reports[new])
        sentences = (change.message.partition("\n")[0] for change in changes)
        lines += [f"| {old} | {new} | {sentence} |" for sentence in sentences]
        same += [] if changes else [str(new)]
    lines += ["", f"Nothing changed at {', '.join(same)}."]
    if others := [str(release) for release in reports if release not in ran]:
        lines[-1] += f" The command could not be read on {', '.join(others)}."
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    sections = [section(kind) for kind in ("sft", "dpo")]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + "\n".join([MARK, *sections]))
