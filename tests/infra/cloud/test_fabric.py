"""EFA and RDMA, with a stand-in for what NCCL writes in its log."""

import pytest

from gpuflow.core import GpuflowError

pytestmark = pytest.mark.slow

WITH_TORCH = {"python": "gpu-python"}


@pytest.fixture
def one_gpu(monkeypatch, cloud):
    """Shapes with RDMA have eight, each of which would take a process."""
    from gpuflow.infra.targets.machines.oci.catalog import _SHAPES
    from support.hosts import L4

    monkeypatch.setitem(_SHAPES, "BM.GPU4.8", _SHAPES["BM.GPU4.8"]._replace(gpus=1))
    cloud.host_options = {"gpus": [L4], "driver": "580.95.05"}


@pytest.mark.long
def test_efa_is_installed_and_proved_and_the_instance_store_is_used(cloud, run_on, said):
    cloud.faults["nccl-log"] = "NET/OFI Selected provider is efa\nUsing network Libfabric\n"
    cloud.faults["instance-store"] = 2
    target = cloud.target(
        "aws", nodes=2, machine="g6.8xlarge", efa=True, instance_store=True, image="ubuntu-24.04"
    )
    command = 'test "$NCCL_NET_PLUGIN" = ofi && pwd | grep ^/scratch/ && grep /scratch /etc/fstab'
    assert run_on(target, command, environment=WITH_TORCH).status == "completed"
    assert said.has("installing the EFA software")
    assert said.has("B/s over EFA")
    stripe = "mdadm --create /dev/md0 --run --level=0 --raid-devices=2 /dev/nvme1n1 /dev/nvme2n1"
    assert all(stripe in each.host.calls for each in cloud.instances())
    assert not cloud.left


@pytest.mark.long
def test_verify_fails_if_nccl_falls_back_to_tcp_on_a_cluster_network(cloud, run_on, one_gpu):
    cloud.faults["nccl-log"] = "NCCL INFO Using network Socket\n"
    target = cloud.target("oci", nodes=2, machine="BM.GPU4.8", rdma="cluster_network")
    with pytest.raises(GpuflowError, match=r"fallen back to TCP, in place of RDMA.*OFED") as end:
        run_on(target, environment=WITH_TORCH)
    assert "train" not in end.value.result.stages
    assert not cloud.left


@pytest.mark.long
def test_a_lost_member_of_an_rdma_cluster_is_replaced(cloud, run_on, said, one_gpu):
    cloud.faults["nccl-log"] = "NCCL INFO Using network IB\n"
    began = cloud.network.shared / "began"
    cloud.on("listing", lambda _: cloud.end(cloud.instances()[0]), when=lambda _: began.exists())
    target = cloud.target("oci", nodes=2, machine="BM.GPU4.8", rdma="cluster_network")
    command = 'echo "$NCCL_IB_TC $NCCL_IB_HCA."; ! mkdir /shared/began || sleep 600'
    result = run_on(target, command, environment=WITH_TORCH)
    assert said.has("41 =mlx5_0,mlx5_1,mlx5_2,mlx5_3,mlx5_6,")
    assert (result.recoveries, said.has("B/s over RDMA")) == (1, True)
    assert (len(cloud.instances()), cloud.left) == (3, [])


@pytest.mark.long
def test_the_disks_that_a_deep_learning_ami_has_mounted_are_used(cloud, run_on, said):
    cloud.faults["instance-store"] = 2
    target = cloud.target("aws", machine="g6.xlarge", instance_store=True)
    run_on(target, "pwd -P")
    assert said.has("/opt/dlami/nvme/gpuflow/")
