import pytest

from tests.faults.copies import copy_drill
from tests.faults.crashes import crash_drill
from tests.faults.endings import endings_drill
from tests.faults.operations import WORK, commit_drill, operation_drill
from tests.faults.workload import LARGE


def test_kills_in_a_pod_lose_no_acknowledged_checkpoint(s3_uri):
    assert crash_drill(s3_uri, seed=1, kills=5, in_pod=True).total() >= 5


def test_kills_outside_a_pod_lose_nothing_and_leave_nothing_behind(folder_uri):
    assert crash_drill(folder_uri, seed=2, kills=5, in_pod=False).total() >= 5


def test_kills_lose_nothing_of_a_model_that_outgrows_the_arena(folder_uri):
    assert crash_drill(folder_uri, seed=3, kills=2, in_pod=True, rows=LARGE).total() == 2


def test_two_ranks_with_workers_and_a_concurrent_writer_lose_nothing_however_they_end(folder_uri):
    assert endings_drill(folder_uri, seed=1, lives=4, in_pod=True).total() == 4


def test_a_sidecar_killed_at_any_operation_of_a_commit_finishes_it_on_restart(s3_uri, proxy):
    assert commit_drill(s3_uri, proxy).total() >= 10


@pytest.mark.parametrize("work", WORK)
def test_a_failure_at_any_store_operation_harms_no_checkpoint(sample, tmp_path, work):
    assert operation_drill(sample, tmp_path, work, stride=9 if work == "merge" else 3).total() >= 2


def test_no_harm_to_the_nodes_copy_makes_a_restore_wrong(folder_uri, tmp_path):
    assert len(copy_drill(folder_uri, tmp_path, seed=1, lives=6)) == 6
