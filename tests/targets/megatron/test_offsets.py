"""Documents past 2^31 tokens: Megatron reads them, and a copy with a 32-bit integer is caught."""

import itertools
import os
import resource
import shutil
from dataclasses import replace

import pytest

import seqcheck
from seqcheck import Case, Example, Report
from seqcheck.environments.building import environment
from seqcheck.search.session import GivenTarget, Session
from seqcheck.search.trials import Trials
from seqcheck.targets.driver import Job
from seqcheck.targets.megatron.dataset import MARKS
from seqcheck.targets.megatron.sparse import SMALL_HOLE, holes_are_free, stays_sparse

TARGET, PINS = "megatron.dataset", ("megatron-core==0.21.0",)
ROWS = tuple(Example(completion=length) for length in (5, 1, 7, 2))


def test_a_hole_is_free_unless_files_may_not_be_so_large():
    assert holes_are_free(1 << 34)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, limits[1]))
    try:
        assert not holes_are_free(1 << 34)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_file_whose_small_hole_takes_room_is_given_no_large_one(tmp_path):
    path = tmp_path / "full"
    path.write_bytes(os.urandom(SMALL_HOLE))  # As if the file system had filled the hole.
    with path.open("r+b", buffering=0) as file:
        assert not stays_sparse(file, 1 << 34)
    assert path.stat().st_size == SMALL_HOLE + 1


@pytest.mark.long
def test_the_release_reads_every_offset_and_loses_only_the_end_of_a_long_epoch():
    choices = {
        "tokens_before": (0, 1 << 20, *MARKS, 1 << 33),
        "filler": ("other_split", "around", "before"),
        "token_dtype": ("int32", "uint16"),
        "merged": (False, True),
        "mmap_bin_files": (True, False),
        "reset_at_eod": (False, True),
    }
    job = Job(target=TARGET)
    with Session() as session, session.runner(replace(job, pins=PINS)) as runner:
        trials = Trials(runner)
        for values in itertools.product(*choices.values()):
            options = dict(zip(choices, values, strict=True))
            case = runner.spec.normalise(Case(examples=ROWS, options=options))
            verdicts = trials.of(case).verdicts
            # The C++ helper counts samples in a float32, which is exact only up to 2^24.
            lost = options["filler"] == "before" and options["tokens_before"] > 1 << 24
            assert "tokens-conserved" in verdicts
            broken = {rule for rule, found in verdicts.items() if found}
            assert broken == ({"tokens-conserved"} if lost else set()), options


@pytest.mark.long
def test_the_search_raises_one_alarm_on_the_release_and_a_script_shows_it(cli):
    report = seqcheck.check(TARGET, pins=PINS)
    (found,) = (result for result in report.failures if "tokens_before" in result.trigger)
    assert (found.rule, found.trigger["filler"]) == ("tokens-conserved", "before")
    Report(results=(found,)).save("r.json")
    done = cli("script", "r.json", "--with", *PINS, "--out", ".")
    assert done.exit_code == 0 and "shows it. AssertionError" in done.output, done.output


def edited_copy(folder, file, old, new):
    place = environment(PINS, GivenTarget(TARGET).libraries(Job(target=TARGET).layout), print)
    shutil.copytree(place.overlay / "megatron", folder / "megatron", copy_function=os.symlink)
    path = folder / "megatron/core/datasets" / file
    text = path.read_text()
    assert text.count(old) == 1
    path.unlink()
    path.write_text(text.replace(old, new))
    return str(folder)


@pytest.mark.long
@pytest.mark.parametrize(
    ("file", "old", "new", "needs"),
    [
        ("indexed_dataset.py", "curr_ptr.item()", "curr_ptr.item() % 2**32", {}),
        ("indexed_dataset.py", "seek(offset)", "seek(offset % 2**32)", {"mmap_bin_files": False}),
        (
            "gpt_dataset.py",
            "sum(self.dataset.sequence_lengths[self.indices])",
            "sum(self.dataset.sequence_lengths[self.indices], dtype=numpy.uint32)",
            {"filler": "around"},
        ),
    ],
    ids=["pointers", "file reader", "tokens per epoch"],
)
def test_the_search_catches_a_copy_with_32_bits(tmp_path, file, old, new, needs):
    checkout = edited_copy(tmp_path, file, old, new)
    report = seqcheck.check(TARGET, pins=PINS, settings={"checkout": checkout})
    triggers = [result.trigger for result in report.failures]
    # The release's own fault needs filler=before.
    ours = [t for t in triggers if "tokens_before" in t and t.get("filler") != "before"]
    assert any(needs.items() <= trigger.items() for trigger in ours), triggers
