"""Getting machines when the cloud makes that hard."""

import sys

import pytest

from gpuflow.core import BadInput, GpuflowError
from gpuflow.core.errors import MayBeRunning
from gpuflow.core.progress import listening
from gpuflow.core.run.record import load_record
from gpuflow.infra.lifecycle.reaper import reap
from support.cloud.ledger import Refusal
from support.faults import FaultyJob, weights_of
from support.hosts import L4
from support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.mark.chaos
def test_ocis_500_for_no_capacity_leads_to_the_next_zone_and_nothing_stays_in_the_first(
    cloud, run_on, said
):
    def second_in_first_zone(entry):
        return entry.zone == "AD-1" and entry.tags["gpuflow-node"] == "main-1"

    beside_the_second = []
    cloud.on("creating", cloud.apis["oci"].NO_CAPACITY, times=9, when=second_in_first_zone)
    cloud.on(
        "created", lambda _: beside_the_second.extend(cloud.left), when=lambda e: e.zone == "AD-2"
    )
    result = run_on(cloud.target("oci", nodes=2))
    assert (result.zone, said.has("Trying again")) == ("AD-2", False)
    assert said.has("oci AD-1 has no capacity: * 500-InternalError, Out of host capacity.")
    names = [each.inputs.get("displayName") for each in beside_the_second]
    assert {name.split("-")[4] for name in names if name} == {"2"}
    assert not cloud.left


@pytest.mark.chaos
def test_a_create_that_never_ends_leads_to_the_next_zone_and_then_the_next_cloud(
    cloud, run_on, said, store
):
    cloud.on("creating", lambda _: cloud.closed.wait(), "Network")
    quota = Refusal(403, "QUOTA_EXCEEDED", "Quota 'NETWORKS' exceeded")
    cloud.on("creating", quota, "Subnetwork")
    target, fallback = cloud.target("gcp", create_timeout="12s"), cloud.target("aws", price=100)
    result = run_on(target, fallbacks=[fallback], limits={"max_duration": "10m", "max_cost": 500})
    assert (result.status, result.target, result.zone) == ("completed", "aws", "us-east-1a")
    assert said.has("gcp us-east1-b has not made the machines in 12.0s")
    assert said.has("Creating 1 machine in gcp us-west1-a")
    assert said.has("is listed on gcp test-project, aws us-east-1")
    *failed, last = load_record(store, result.run_id).rentals
    assert last.deadline - last.began_at == pytest.approx(600 - sum(r.seconds for r in failed))
    assert [each.hourly_cost for each in failed] == [0, 0]
    assert not cloud.left


@pytest.mark.long
def test_a_permission_error_stops_at_once(cloud, run_on):
    cloud.on("creating", cloud.apis["aws"].DENIED, "Vpc")
    with pytest.raises(GpuflowError, match=r"(?s)refused access.*Unauthorized.*AWS_PROFILE") as end:
        run_on(cloud.target("aws"), fallbacks=[cloud.target("oci")], keep="1h")
    assert (end.value.result.torn_down, end.value.result.cost) == (True, 0)
    assert not cloud.entries


@pytest.mark.parametrize("kind", ["gcp", "aws", "oci"])
def test_bad_data_or_credentials_are_refused_before_anything_is_created(cloud, run_on, kind, store):
    with pytest.raises(BadInput, match=r"data\.source: /no/such/data does not exist"):
        run_on(cloud.target(kind), data={"source": "/no/such/data"})
    cloud.on("listing", cloud.apis[kind].DENIED, times=9)
    with pytest.raises(BadInput, match=f"target: {kind} .* refused access"):
        run_on(cloud.target(kind))
    assert (cloud.entries, store.children("runs")) == ([], [])


def test_zones_that_cannot_serve_are_each_named(cloud, run_on):
    fallback = cloud.target("aws", zones="us-east-1a", network={"subnet": "subnet-elsewhere"})
    message = r"(?s)AD-1 does not offer you BM.GPU.H100.8.*AD-3 cannot.*none of network.subnet"
    with pytest.raises(BadInput, match=message):
        run_on(
            cloud.target("oci", machine="BM.GPU.H100.8", zones=["AD-1", "AD-3"]),
            fallbacks=[fallback],
        )
    assert not cloud.entries


@pytest.mark.chaos
def test_a_spot_node_that_is_taken_during_a_recipe_is_replaced(cloud, run_on, said, tmp_path):
    # The recipe fails first, as a program does whose machine is shutting down.
    (tmp_path / "recipe.sh").write_text("! mkdir /shared/failed")

    def take_away(_):
        cloud.end(next(e for e in cloud.instances() if "instanceMarketOptions" in e.inputs))

    cloud.on("listing", take_away, when=lambda _: (cloud.network.shared / "failed").exists())
    group = {"name": "spot", "spot": True, "recipes": str(tmp_path / "recipe.sh")}
    result = run_on(cloud.target("aws", groups=[group]))
    assert (result.status, result.recoveries, said.has("recipe.sh failed")) == (
        "completed",
        1,
        False,
    )
    assert sorted(e.tags["gpuflow-node"] for e in cloud.instances()) == [
        "main-0",
        "spot-0",
        "spot-0",
    ]
    assert not cloud.left


@pytest.mark.chaos
def test_a_preempted_node_is_replaced_and_training_ends_on_the_same_bits(
    cloud, impatient, undisturbed
):
    environment = {"python": sys.executable, "env": {"FAULTS": "/shared", "OMP_NUM_THREADS": 1}}
    target = cloud.target("gcp", nodes=2, spot=True)
    job = FaultyJob(impatient, "ddp", cloud.network.shared, target=target, environment=environment)
    run = impatient.start("run", job.plan("pause").path, "--json")
    run.until(job.is_paused)
    run.until_said("Stored the checkpoint of step 28")
    cloud.end(next(each for each in cloud.instances() if each.tags["gpuflow-node"] == "main-0"))
    assert weights_of(run.ends().json) == undisturbed("ddp")
    assert "Continuing from the checkpoint of step 28" in run.stderr
    assert (len(cloud.instances()), cloud.left) == (3, [])


def on_loss_of(cloud, name="main-1"):
    """A command that waits to lose a node the first time that it runs."""
    began = cloud.network.shared / "began"

    def lose(_):
        cloud.end(next(e for e in cloud.instances() if e.tags.get("gpuflow-node", name) == name))

    cloud.on("listing", lose, when=lambda _: began.exists())
    return '[ "$GPUFLOW_NODE_RANK" != 0 ] || ! mkdir /shared/began || sleep 600'


@pytest.mark.chaos
def test_with_no_capacity_for_a_replacement_training_goes_on_with_fewer(cloud, run_on):
    began = cloud.network.shared / "began"
    cloud.on("creating", cloud.apis["aws"].NO_CAPACITY, when=lambda _: began.exists())
    result = run_on(cloud.target("aws", nodes=2, min_nodes=1), on_loss_of(cloud))
    assert ([node.name for node in result.nodes], result.zone) == (["main-0"], "us-east-1a")
    assert not cloud.left


@pytest.mark.long
def test_with_no_capacity_for_a_replacement_the_run_starts_afresh(cloud, run_on):
    def is_late_in_first_zone(entry):
        return entry.zone == "us-east-1a" and (cloud.network.shared / "began").exists()

    cloud.on("creating", cloud.apis["aws"].NO_CAPACITY, times=9, when=is_late_in_first_zone)
    result = run_on(cloud.target("aws", nodes=2), on_loss_of(cloud))
    assert (len(result.nodes), result.zone, cloud.left) == (2, "us-west-2b", [])


@pytest.mark.chaos
def test_a_group_whose_recovery_is_manual_is_not_replaced(cloud, run_on):
    target = cloud.target("aws", groups=[{"name": "dear", "recovery": "manual"}])
    with pytest.raises(GpuflowError, match=r"(?s)dear-0 is lost.*its recovery is manual"):
        run_on(target, on_loss_of(cloud, "dear-0"))
    assert (len(cloud.instances()), cloud.left) == (2, [])


@pytest.mark.long
def test_a_machine_that_never_takes_the_runs_host_key_is_not_trusted(cloud, run_on):
    cloud.faults["boot-script"] = "true"
    with pytest.raises(GpuflowError, match=r"(?s)not with the run's keys.*target\.allow_from"):
        run_on(cloud.target("aws", wait_for_node="2s"))
    assert (len(cloud.instances()), cloud.left) == (1, [])


@pytest.mark.long
def test_a_capacity_block_is_used_and_stays_and_a_wrong_id_is_named(cloud, run_on):
    inputs, where = {"type": "capacity-block"}, {"region": "us-east-1"}
    cloud.add(block := cloud.apis["aws"].entry_for(cloud, "CapacityReservation", inputs, where))
    with pytest.raises(GpuflowError, match="reservation: cr-0 is not in us-east-1"):
        run_on(cloud.target("aws", zones="us-east-1a", reservation="cr-0"))
    result = run_on(cloud.target("aws", zones="us-east-1a", reservation=block.id))
    assert (result.status, cloud.left) == ("completed", [block])


@pytest.mark.long
def test_a_replacement_touches_no_other_machine_and_no_key_is_stored_in_clear(cloud, run_on, store):
    def read_back(entry):
        entry.outputs |= {"scratchDisks": [{"interface": "NVME"}]}

    def read_state(_):
        stored.extend(store.read(f"runs/{name}") or b"" for name in store.sizes("runs"))

    stored = []
    cloud.on("created", read_back, times=9)
    cloud.on("deleting", read_state)
    assert run_on(cloud.target("gcp", nodes=2), on_loss_of(cloud)).recoveries == 1
    names = sorted(each.tags["gpuflow-node"] for each in cloud.instances())
    assert names == ["main-0", "main-1", "main-1"]
    assert any(b"ciphertext" in each for each in stored)
    assert not any(b"PRIVATE KEY" in each for each in stored)


@pytest.mark.long
def test_a_rented_machine_installs_no_upgrades_by_itself(cloud, run_on, said):
    run_on(cloud.target("aws"), "apt-config shell periodic APT::Periodic::Enable")
    assert said.has("periodic='0'")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["aws", "gcp"])
def test_a_gpu_machine_has_a_driver_from_its_image_and_is_not_rebooted(cloud, run_on, said, kind):
    run_on(cloud.target(kind, machine=cloud.apis[kind].MACHINE, disk_gb=10))
    assert said.has("no reboot needed; the driver 580.95.05 fits")
    assert not [call for call in cloud.instances()[0].host.calls if "nvidia" in call]


@pytest.mark.long
@pytest.mark.parametrize("model", ["FLEX_START", "RESERVATION_BOUND"])
def test_gcps_largest_machines_are_had_in_the_ways_that_it_sells_them(cloud, run_on, model):
    wanted = {"flex_start": True, "machine": "a4-highgpu-8g"}
    if model == "RESERVATION_BOUND":
        wanted = {"reservation": "block", "machine": "a3-megagpu-8g"}
        machines = {"instanceProperties": {"machineType": wanted["machine"]}}
        inputs = {"name": "block", "zone": "us-east1-b", "deploymentType": "DENSE"}
        gcp = cloud.apis["gcp"]
        cloud.add(
            gcp.entry_for(
                cloud, "Reservation", inputs | {"specificReservation": machines}, gcp.TARGET
            )
        )
    cloud.host_options = {"gpus": [L4] * 8}
    assert run_on(cloud.target("gcp", zones="us-east1-b", **wanted)).status == "completed"
    assert cloud.instances()[0].inputs["scheduling"]["provisioningModel"] == model
    assert [each.inputs["mtu"] for each in cloud.entries if each.kind == "Network"] == [8896]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["aws", "oci"])
def test_machines_are_ended_over_ssh_once_the_credentials_have_expired(
    cloud, run_on, store, monkeypatch, kind
):
    def expire(update):
        cloud.has_expired |= getattr(update, "stage", "") == "train"

    monkeypatch.setattr("gpuflow.tasks.teardown._RETRIES", 0)
    with listening(expire), pytest.raises(MayBeRunning, match="refused access") as end:
        run_on(cloud.target(kind))
    assert end.value.result.status == "completed"
    wait_for(lambda: not cloud.instances("running"), seconds=120)
    cloud.has_expired = False
    assert ([each.error for each in reap(store)], cloud.left) == ([None], [])
