"""The current findings in Accelerate and Ulysses, each beside its workaround, without seqcheck.

As in test_reproductions.py, a test that fails has been fixed upstream.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """For each function of the script: what each rank saw, then the same with the workaround."""
    folder = tmp_path_factory.mktemp("ranks")
    rendezvous = (
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/meet",
    )
    script = Path(__file__).with_name("on_two_ranks.py")
    local = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            *rendezvous,
            script,
            folder,
        ],
        env=os.environ | local | {"CUDA_VISIBLE_DEVICES": ""},
        check=True,
        timeout=600,
    )
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    return {name: list(zip(first[name], second[name], strict=True)) for name in first}


def test_ranks_seeded_apart_shuffle_apart_unless_there_is_a_data_seed(seen):
    assert [len({*a, *b}) == 8 for a, b in seen["seedable_sampler"]] == [False, True]


def test_tp_peers_shuffle_apart_unless_the_loader_has_a_generator(seen):
    assert [a == b for a, b in seen["peers_shuffle"]] == [False, True]


def test_a_batch_sampler_hears_of_the_epoch_only_from_its_owner(seen):
    assert seen["batch_sampler"] == [(True, True), (False, False)]


def test_a_dispatching_loader_skips_one_ranks_batches_and_not_all_ranks(seen):
    assert seen["dispatched_resume"] == [([1, 3], [2, 1]), ([2], [3])]


def test_a_stream_dealt_by_shards_is_uneven_unless_it_is_dispatched(seen):
    assert seen["sharded_stream"] == [(2, 1), (2, 2)]


def test_cp_peers_get_different_batches_of_a_stream_unless_it_is_not_dispatched(seen):
    assert seen["stream_under_cp"] == [([0], [1]), ([0, 1], [0, 1])]


def test_replicas_get_the_same_batches_beside_tp_unless_the_stream_is_not_dispatched(seen):
    assert seen["stream_under_dp_and_tp"] == [([0, 1], [0, 1]), ([0], [1])]


def test_a_stream_too_short_for_a_step_crashes_only_if_it_is_dispatched(seen):
    assert seen["short_stream"] == [("TypeError", "TypeError"), ([], [])]


def test_len_is_wrong_only_with_split_batches(seen):
    assert seen["lengths"] == [([0, 1], [1, 1]), ([0, 0], [0, 0])]


def test_the_adapters_second_epoch_is_short_unless_the_first_was_drained(seen):
    assert [counts for counts, _ in seen["second_epoch"]] == [[4, 0], [4, 4]]


def test_a_flat_batch_crashes_the_adapter_and_a_padded_one_does_not(seen):
    assert [outcome for outcome, _ in seen["flat_batches"]] == ["IndexError", [1, 1]]


def test_accumulation_under_ulysses_is_a_mean_of_means(seen):
    ((logged, _), _), ((six, two, _), _) = seen["under_ulysses"]
    assert logged == pytest.approx((six + two) / 2, abs=1e-3)
    assert logged != pytest.approx((6 * six + 2 * two) / 8, abs=1e-2)


def test_packed_documents_see_each_other_under_ulysses_and_sdpa(seen):
    ((_, logged), _), ((*_, alone), _) = seen["under_ulysses"]
    assert logged != pytest.approx(alone, abs=1e-2)


def test_a_dispatched_stream_loses_rows_where_its_workers_end(seen):
    assert [len({*a, *b}) == 6 for a, b in seen["dispatched_workers"]] == [False, True]


def test_a_trainer_cannot_dispatch_a_stream_of_unequal_rows(seen):
    assert seen["trainer_on_a_stream"] == [("RuntimeError", None), (None, None)]


def test_metrics_count_a_repeated_example_inside_a_flat_batch(seen):
    assert seen["flat_metrics"] == [(4, 4), (2, 2)]


def test_evaluation_crashes_if_it_gathers_objects(seen):
    assert seen["gathered_objects"] == [("ValueError", "ValueError"), (None, None)]


def test_batch_rebalance_resumes_a_later_epoch_in_another_order(seen):
    assert [all(ranks) for ranks in seen["rebalanced_resume"]] == [False, True]


def test_a_trainers_ranks_get_unequal_batches_of_shards_that_they_do_not_divide(seen):
    assert seen["trainer_on_shards"] == [([8, 8], [4, 4]), ([6, 6], [6, 6])]


def test_gkd_divides_by_the_ranks_twice(seen):
    assert seen["distilled"] == [(0.5, 0.5), (1, 1)]


def test_only_rank_0_finds_what_was_precomputed_for_rows_in_memory(seen):
    assert seen["precomputed"] == [(None, "FileNotFoundError"), (None, None)]


def test_a_filled_last_step_lifts_the_evaluation_loss_above_every_rows(seen):
    assert [share > 1 for share, _ in seen["filled_evaluation"]] == [True, False]
