"""Rows in files, behind a transform, or passed to `evaluate` reach a trainer as the case's own."""

from dataclasses import replace

import pytest
import transformers
from datasets.fingerprint import Hasher
from drawing import drawn

from seqcheck import Case, Example, Layout
from seqcheck.core.case import Segment
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.search.session import Session
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.targets.transformers.trainer import Trainer
from seqcheck.trace.run import Run

PAIRS = (Example(prompt=2, completion=2, rejected=3), Example(prompt=3, completion=1, rejected=2))
ROWS = (Example(completion=5), Example(completion=5), Example(completion=5))
PRECOMPUTED = {"precompute_ref_log_probs": True, "ref_model": False}
ON_NODES = """
import os, pathlib, tempfile, torch, transformers

def join(*args, real=torch.distributed.init_process_group, **options):
    node = pathlib.Path({root!r}, {nodes!r}[options["rank"]])
    node.mkdir(exist_ok=True)
    os.chdir(node)
    tempfile.tempdir = "/proc/self/cwd"  # One path, and on each node another folder.
    real(*args, **options)

torch.distributed.init_process_group = join

class OnNodes(transformers.Trainer):
    def train(self):
        file = os.path.realpath(self.train_dataset.cache_files[0]["filename"])
        pathlib.Path({root!r}, "rank-" + os.environ["RANK"]).write_text(file)
        return super().train()
"""


def verdicts(target, examples, **options):
    kind = "preference" if examples is PAIRS else "sft"
    case = Case(kind=kind, examples=examples, options=options)
    found = judge(Run(case, [load(Job(target=target)).observe(case)]), all_rules())
    assert "tokens-conserved" in found
    return {rule for rule, violations in found.items() if violations}


@pytest.mark.parametrize("storage", ["files", "transform"])
def test_a_trainer_that_reads_its_rows_once_passes(storage):
    assert verdicts("transformers.trainer", ROWS, dataset_storage=storage) == set()


@pytest.mark.parametrize("nodes", [("a", "a"), ("a", "b")])
def test_rows_in_files_reach_nodes_that_share_no_temporary_folder(tmp_path, nodes):
    (tmp_path / "nodes.py").write_text(ON_NODES.format(root=str(tmp_path), nodes=nodes))
    job = Job(target=f"{tmp_path}/nodes.py:OnNodes", layout=Layout(dp=2))
    case = Case(examples=ROWS[:2] * 2, layout=job.layout, options={"dataset_storage": "files"})
    with Session() as session, session.runner(job) as ranks:
        found = judge(Run(case, ranks.run(case)), all_rules())
    assert not any(found.values()) and "gradient-matches" in found
    files = {(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)}
    assert len(files) == len(set(nodes))


def test_datasets_are_fingerprinted_by_their_content():
    hashes = []

    class Hashing(transformers.Trainer):
        def get_train_dataloader(self):
            hashes.extend(Hasher.hash(text) for text in ("same", "same"))
            return super().get_train_dataloader()

    Trainer(Job(target="mine"), Hashing).observe(Case(examples=ROWS))
    assert set(hashes) == {Hasher.hash("same")}


def test_a_trainer_that_maps_through_a_transform_is_caught(monkeypatch):
    real = transformers.Trainer.get_train_dataloader

    def mapping(self):
        self.train_dataset = self.train_dataset.map(dict)
        return real(self)

    monkeypatch.setattr(transformers.Trainer, "get_train_dataloader", mapping)
    assert verdicts("transformers.trainer", ROWS) == set()
    assert "tokens-conserved" in verdicts("transformers.trainer", ROWS, dataset_storage="transform")


@pytest.mark.parametrize("how", ["named", "passed", "passed_named"])
def test_a_reference_pass_is_not_taken_for_the_evaluation(how):
    assert verdicts("trl.dpo", PAIRS, do_eval=True, eval_dataset=how, **PRECOMPUTED) == set()


def test_an_end_token_in_a_row_that_was_never_dealt_is_not_missed():
    wrapped = {"packing": True, "packing_strategy": "wrapped", "max_length": 8}
    rows = (Example(completion=2),) * 3
    assert verdicts("trl.sft", rows, **wrapped, max_steps=3, per_device_train_batch_size=1) == set()


def test_an_image_opens_a_text_that_has_a_system_prompt():
    turns = [Segment(role, 1, role == "assistant") for role in ("system", "user", "assistant")]
    found = verdicts("trl.sft", (Example.of(*turns),), format="prompt_completion", images="fixed")
    assert found == set()


def test_an_option_is_not_tried_where_what_it_needs_is_not_offered():
    spec = load(Job(target="transformers.trainer")).spec
    options = [replace(o, choices=(False,)) if o.name == "do_eval" else o for o in spec.options]
    cases = drawn(replace(spec, options=tuple(options)), Case(examples=()), {}, 50, 0)
    assert not any("do_eval" in case.options for case in cases)
