"""What is left of a run for its next owner."""

import pytest

from gpuflow.core import GpuflowError
from gpuflow.core.run.cluster import ClusterRecord, find_cluster, save_cluster
from gpuflow.core.run.lease import Lease
from gpuflow.infra.lifecycle.cluster import Cluster
from gpuflow.infra.lifecycle.finish import is_left_to_judge, take_scores
from support.runs import made_up_run


@pytest.mark.parametrize("is_superseded", [False, True])
def test_only_the_owner_drops_the_clusters_record(store, is_superseded):
    with Lease.take(store, "a", "run") as lease:
        save_cluster(store, record := ClusterRecord(id="a", kind="local"))
        cluster = Cluster(record, store, lease)
        if is_superseded:
            Lease.take(store, "a", "down", force=True).release()
        cluster.drop_record()
    assert (find_cluster(store, "a") is not None) == is_superseded


def test_a_run_that_is_called_trained_and_has_no_model_is_left_to_train(store):
    run = made_up_run(store, is_trained=True)
    with run.lease, pytest.raises(GpuflowError, match="left no model"):
        take_scores(run)
    assert not is_left_to_judge(run)
