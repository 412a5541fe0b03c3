"""`--kind loader`: samplers and loaders, with their parameters filled by name."""

import random
from functools import partial

import pytest
from torch.utils.data import DataLoader, DistributedSampler
from verdicts import assert_clean, finding, rules

import seqcheck

check = partial(seqcheck.check, kind="loader", isolate=False, max_examples=12, layouts=["dp=2"])
LOADER_RULES = {"dp-partition", "epoch-complete", "order-follows-seed"}


class ByLength:
    """Yields lists of indices, and repeats none."""

    def __init__(self, lengths, dp_rank, dp_size, micro_batch_size, seed=0, fault=None):
        vars(self).update(locals(), epoch=0)

    def set_epoch(self, epoch):
        self.epoch = 0 if self.fault == "epoch" else epoch

    def batches(self):
        seed = {"rank": self.seed + self.dp_rank, "seed": 0}.get(self.fault, self.seed)
        source = random if self.fault == "global" else random.Random(seed + self.epoch)
        order, size = (
            sorted(range(len(self.lengths)), key=self.lengths.__getitem__),
            self.micro_batch_size,
        )
        batches = [order[at : at + size] for at in range(0, len(order), size)]
        source.shuffle(batches)
        return batches[self.dp_rank :: self.dp_size]

    def __iter__(self):
        return iter([[i + (self.fault == "index") for i in batch] for batch in self.batches()])

    def __len__(self):
        return len(self.batches()) + (self.fault == "len")


def test_torchs_sampler_passes_once_its_tail_is_declared():
    assert "--set dp_tail=repeat" in finding(check(DistributedSampler), "dp-partition").message
    report = check(DistributedSampler, settings={"dp_tail": "repeat"}, layouts=[])
    assert_clean(report)
    assert rules(report, "passed") >= LOADER_RULES
    assert {result.layout.dp for result in report.results} == {1, 2, 3, 4}


def test_a_batch_sampler_in_other_spellings():
    report = check(ByLength)
    assert_clean(report)
    assert rules(report, "passed") >= LOADER_RULES


@pytest.mark.parametrize(
    ("fault", "rule"),
    [
        ("rank", "dp-partition"),
        ("epoch", "order-follows-seed"),
        ("seed", "order-follows-seed"),
        ("global", "order-follows-seed"),
        ("len", "epoch-complete"),
        ("index", "no-crash"),
    ],
)
def test_its_faults(fault, rule):
    assert rule in rules(check(ByLength, settings={"fault": fault}), "failed")


@pytest.mark.parametrize("twice", [False, True])
def test_a_loader_that_yields_batches_of_tokens(twice):
    def build(dataset, rank, world_size, batch_size, seed, drop_last=False):
        dataset = dataset[rank::world_size] if twice else dataset
        sampler = DistributedSampler(dataset, world_size, rank, seed=seed)
        return DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last)

    report = check(build, settings={"dp_tail": "repeat"})
    assert ("dp-partition" in rules(report, "failed")) == twice
    assert report.exit_code == twice


def test_a_generator_is_built_again_for_each_epoch():
    def rows_of_rank(data, rank, world_size):
        yield from data[rank::world_size]

    assert_clean(check(rows_of_rank))


def test_what_cannot_be_called_says_so():
    with pytest.raises(seqcheck.CannotCheck, match="--set dataset_parameter=NAME"):
        check(lambda corpus, rank, world_size: corpus)
    with pytest.raises(seqcheck.CannotCheck, match=r"(?s)call was: <lambda>\(.*rank=0.*'shard'"):
        check(lambda dataset, rank, world_size: dataset.shard(world_size, rank))


@pytest.mark.long
def test_one_that_asks_torch_for_its_rank_runs_on_real_ranks(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch.utils.data import DistributedSampler\n"
        "def sampler(dataset, seed):\n"
        "    return DistributedSampler(dataset, seed=seed, drop_last=True)\n"
    )
    words = ("check", "mine.py:sampler", "--kind", "loader", "--layout", "dp=2")
    done = cli(*words, "--set", "dp_tail=drop", "--require", "order-follows-seed")
    assert done.exit_code == 0 and "gloo" in done.output
