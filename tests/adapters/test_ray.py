"""Ray is imported and run only inside a namespace: the checks themselves are in ray_checks.py."""

import shutil

import pytest

from tests import ray_cluster
from tests.programs import need

pytestmark = pytest.mark.timeout(900)

ALONE = [
    "every_kind_of_field_becomes_a_column",
    "arrow_types_become_fields",
    "only_the_same_rows_of_the_same_task_count_as_stored",
    "tasks_keep_to_the_stream_that_was_planned",
    "compressed_fields_count_at_their_full_size",
    "compressed_values_of_varying_shape_come_in_small_tables",
    "fields_may_name_what_only_a_later_source_has",
    "conditions_and_windows_are_a_readers_however_the_tasks_are_cut",
    "video_is_whole_in_tasks_that_start_in_mid_chain",
    "wrong_arguments_fail_in_the_driver",
]
ON_A_CLUSTER = [
    "both_nodes_read_roots_and_daemons",
    "unwanted_columns_are_never_decoded",
    "windows_are_selected_and_projected_on_the_cluster",
    "a_stream_is_copied_to_a_root",
    "video_is_copied_as_video",
    "the_manual_runs",
    "a_schema_of_megabytes_is_read",
    "a_read_task_that_is_killed_halfway_gives_each_row_once",
    "a_write_task_that_is_killed_halfway_stores_each_row_once",
    "the_example_finds_the_pendulums_law",
]
ARCHIVE = "an_archive_is_a_source"


def scenario(folder, names, cluster):
    from tests.adapters.ray_checks import run

    return run(folder, names, cluster)


def failures(tmp_path_factory, names, cluster):
    with ray_cluster.namespace() as namespace:
        return namespace.run(scenario, tmp_path_factory.mktemp("ray"), names, cluster, timeout=800)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return failures(tmp_path_factory, ALONE, cluster=False)


@pytest.fixture(scope="module")
def on_a_cluster(tmp_path_factory):
    return failures(tmp_path_factory, [*[ARCHIVE] * bool(shutil.which("weed")), *ON_A_CLUSTER], cluster=True)


@pytest.mark.parametrize("name", ALONE)
def test_tasks(alone, name):
    assert alone[name] is None, alone[name]


@pytest.mark.parametrize("name", [*ON_A_CLUSTER, ARCHIVE])
def test_cluster(on_a_cluster, name):
    if name == ARCHIVE:
        need("seaweedfs", "weed")
    assert on_a_cluster[name] is None, on_a_cluster[name]
