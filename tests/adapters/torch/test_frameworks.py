"""Accelerate, Lightning and plain DDP as judges, on two real ranks. The checks are in `torch_frameworks`."""

import json

import pytest

from tests.adapters.torch.test_distributed import name_loopback, torchrun
from tests.isolated import run_isolated
from tests.support import REPOSITORY

JOBS = {
    "lightning": [
        "lightning_takes_a_stream_that_was_made_before_the_ranks",
        "lightning_resumes_exactly",
        "lightning_resumes_at_the_edges_of_an_epoch",
        "lightning_reads_whole_passes_after_a_start_position",
        "lightning_moves_on_when_it_cuts_epochs_short",
        "lightning_validates_on_all_samples_after_its_sanity_check",
        "lightning_validates_on_equally_many_batches_of_files",
    ],
    "accelerate": [
        "accelerate_gives_each_sample_once",
        "accelerate_resumes_exactly",
        "accelerate_skips_once_after_a_loaded_state",
        "a_rank_that_waits_alone_for_a_dataset_says_so",
        "accelerate_resumes_its_stateful_loader_or_refuses_it",
        "accelerate_keeps_a_start_position_and_a_chosen_epoch",
        "accelerate_loses_nothing_to_short_batches",
        "accelerate_splits_wrappers_replays_and_maps_once",
        "a_batch_that_accelerate_rebuilt_says_so",
        "batches_that_accelerate_cannot_send_are_refused",
        "a_loader_that_is_not_prepared_splits_by_itself",
        "ddp_gets_equally_many_batches_of_files",
        "ranks_resume_unseeded_files_from_the_state_of_rank_0",
        "ranks_agree_on_conditions_annotations_and_gaps",
        "one_rank_commits_for_all_only_if_they_train",
    ],
}


def on_two_ranks(folder, checks):
    from tests.adapters.torch import torch_recipes

    name_loopback(folder)
    torch_recipes.write(folder)
    torch_recipes.write_uneven(folder)
    assert torchrun(2, REPOSITORY / "tests/adapters/torch/torch_frameworks.py", folder, *checks).wait() == 0


@pytest.mark.timeout(900)
@pytest.mark.parametrize("framework", JOBS)
def test_on_two_ranks(tmp_path, framework):
    """One job runs all checks of a framework, because starting it takes longer than most of them."""
    run_isolated(on_two_ranks, tmp_path, JOBS[framework], timeout=880)
    failures = [
        f"{check}, on rank {rank}:\n{failure}"
        for check in JOBS[framework]
        for rank in (0, 1)
        if (failure := json.loads((tmp_path / f"{check}.{rank}.json").read_text()))
    ]
    assert not failures, "\n".join(failures)
