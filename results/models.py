"""Rewrites the table in models.md from the installed transformers. `make models` runs this."""

import json
from collections import defaultdict
from pathlib import Path

from transformers import CONFIG_MAPPING

from seqcheck.core.case import Case
from seqcheck.core.observation import Crash
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.targets.driver import Job
from seqcheck.targets.transformers.models import Models, architecture_of
from seqcheck.trace.run import Run

PAGE = Path(__file__).with_suffix(".md")
MARK = "<!-- `make models` writes all that follows. -->\n"
COLUMNS = {
    ("position_ids",): "Positions",
    ("cu_seq_lens",): "+ `cu_seq_lens`",
    ("seq_idx",): "+ `seq_idx`",
    ("all",): "All",
    ("position_ids", "flash_attention_2"): "Flash, positions",
    ("all", "flash_attention_2"): "Flash, all",
    ("right_padding",): "Right padding",
    ("left_padding",): "Left padding",
    ("right_padding", 1): "Loss",
    ("right_padding", 2): "Loss, accumulated",
    (): "Causal",
}


def verdict(driver: Models, case: Case) -> str:
    seen = driver.observe(case)
    if seen.crash:
        return "refused" if seen.crash.refusal else "**crash**"
    found = judge(Run(case, [seen]), rules_for(driver.spec)).values()
    causes = [f"**{violation.cause}**" for each in found for violation in each]
    return causes[0] if causes else "ok" if seen.steps else "-"


def tables(driver: Models) -> str:
    cells: dict[str, dict[tuple[object, ...], str]] = defaultdict(dict)
    unbuilt, text_only = {}, []
    for case in driver.spec.inputs.cases:
        model_type, *column = case.options.values()
        architecture = architecture_of(model_type)
        if isinstance(architecture, Crash):
            unbuilt[model_type] = architecture.message.partition(": ")[2]
            continue
        own = CONFIG_MAPPING[model_type].model_type
        if not column and json.loads(architecture)["model_type"] != own:
            text_only.append(model_type)
        cells[model_type][tuple(column)] = verdict(driver, case)
    alike = defaultdict(list)
    for model_type, row in cells.items():
        alike[tuple(row.get(column, "-") for column in COLUMNS)].append(model_type)

    def soundest_first(row: tuple[str, ...]) -> object:
        return [cell.startswith("*") for cell in row], row.count("-"), row

    versions = driver.spec.versions
    lines = [
        f"transformers {versions['transformers']} has {len(cells) + len(unbuilt)} types, "
        f"and {len(cells)} have verdicts. They ran on a CPU, with torch {versions['torch']}.",
        "",
        f"| `model_type` | {' | '.join(COLUMNS.values())} |",
        "|---" * (len(COLUMNS) + 1) + "|",
        *(
            f"| {', '.join(alike[row])} | {' | '.join(row)} |"
            for row in sorted(alike, key=soundest_first)
        ),
        "",
        f"Only the text model inside was run for {', '.join(text_only)}.",
        "",
        "| No tiny model | Because |",
        "|---|---|",
        *(f"| {name} | `{why.replace('`', '')}` |" for name, why in unbuilt.items()),
    ]
    return "\n".join(lines) + "\n"


def page() -> str:
    prose = PAGE.read_text().partition(MARK)[0]
    return f"{prose}{MARK}\n{tables(Models(Job(target='transformers.models')))}"


if __name__ == "__main__":
    PAGE.write_text(page())
