"""Mutation testing of seqcheck.reference, with the rules as the only tests."""

import gc
import json
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import click
import mutating
import probes
import torch
from forking import Died, forked, on_ranks
from searches import CRASH, NEED_TP, Recording

GOAL = 0.95


def _broadcasts():
    return [outcome for outcomes in on_ranks(3, probes.broadcasts) for outcome in outcomes]


class Outputs:
    """What the unmutated reference gives for each probe."""

    def __init__(self):
        self.calls = probes.calls()
        (self.due,) = forked(lambda: [mutating.covering(probes.outcome, c) for c in self.calls])
        self.broadcasts = _broadcasts()

    def effect(self, mutant):
        """`output` if a valid call differs, `refusal` if only an invalid one does, or `none`."""
        if mutant.file == "broadcast.py":
            try:
                pairs = zip(_broadcasts(), self.broadcasts, strict=True)
            except Died:
                return "output"
        else:
            pairs = (
                (probes.outcome(call), due)
                for call, (due, lines) in zip(self.calls, self.due, strict=True)
                if mutating.reaches(lines, mutant)
            )
        effect = "none"
        for found, due in pairs:
            if found != due:
                if not due[0]:
                    return "output"
                effect = "refusal"
        return effect


def fate(mutant, recording, outputs, *, always_judge=False):
    """What the mutant changes, how the rules take it, and which rule speaks first."""

    def run(probing):
        mutating.install(mutant)
        effect = outputs.effect(mutant) if probing else "output"
        if effect != "output" and not always_judge:
            return effect, None, None
        return effect, *(recording.verdict(mutant) or ("survived", None))

    # To die in a probe is to change an output, but only a death in the search is a catch.
    for probing in (True, False):
        with suppress(Died):
            return forked(partial(run, probing))[0]
    return "output", "failed", CRASH


def _require_sound(recording, outputs):
    """A harness that caught the unmutated reference would catch anything."""
    for file in ("cuts.py", NEED_TP[0]):
        (docstring, *_) = mutating.tree(file).body
        same = mutating.Mutant(file, 1, "none", None, (("body", 0),), docstring)
        found = fate(same, recording, outputs, always_judge=True)
        if found != ("none", "survived", None):
            raise SystemExit(f"The harness gives {found} for the unmutated {file}.")


@click.command(help=__doc__)
@click.option("--file", "files", multiple=True, help="Mutate only this file, such as cuts.py.")
@click.option("--every", default=1, type=click.IntRange(1), help="Take only every Nth mutant.")
@click.option("--seed", default=0, help="The seed of the rules' search.")
@click.option("--json", "out", type=Path, help="Write each mutant's fate to this file.")
def main(files, every, seed, out):
    chosen = [mutant for mutant in mutating.mutants() if not files or mutant.file in files]
    if not chosen:
        raise click.BadParameter(f"the reference has no {', '.join(files)}", param_hint="--file")
    rows = list(fates(chosen[::every], seed))
    if out:
        out.write_text(json.dumps(rows, indent=1))
    raise SystemExit(int(summarise(rows) < GOAL))


def fates(chosen, seed):
    torch.set_num_threads(1)
    recording, outputs = Recording(seed), Outputs()
    mutating.dependants()
    gc.freeze()  # Or each child's collector would copy every page of the parent.
    _require_sound(recording, outputs)
    for mutant in chosen:
        effect, verdict, rule = fate(mutant, recording, outputs)
        place = f"{mutant.file}:{mutant.line}"
        if verdict == "survived":
            click.echo(f"{verdict:<10}{place}  {mutant.change}")
        yield {
            "at": place,
            "change": mutant.change,
            "effect": effect,
            "verdict": verdict,
            "by": rule,
        }


def summarise(rows):
    effects = Counter(row["effect"] for row in rows)
    verdicts = Counter(row["verdict"] for row in rows if row["verdict"])
    rules = Counter(row["by"] for row in rows if row["by"])
    click.echo()
    for label, counts in (("Changes", effects), ("Verdicts", verdicts), ("First rule", rules)):
        click.echo(f"{label}: " + ", ".join(f"{name} {n}" for name, n in counts.most_common()))
    caught = effects["output"] - verdicts["survived"]
    score = caught / max(effects["output"], 1)
    click.echo(f"Caught {caught} of the {effects['output']} that change an output: {score:.1%}")
    meant, silent = caught - rules[CRASH], effects["output"] - rules[CRASH]
    click.echo(f"Without those that only crash, {meant} of {silent}: {meant / max(silent, 1):.1%}")
    return score


if __name__ == "__main__":
    main()
