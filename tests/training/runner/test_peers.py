import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuflow.training.runner.diagnosis import Failure
from gpuflow.training.runner.machine import interface_with
from gpuflow.training.runner.peers import Peers, accept_workers, connect_to_leader, reachable


def test_nodes_on_the_leaders_machine_get_its_outer_address():
    addresses = ["127.0.0.1", "10.0.0.7", "127.0.0.1"]
    assert reachable(addresses, ["10.0.0.2", "127.0.1.1"]) == ["10.0.0.2", "10.0.0.7", "10.0.0.2"]
    assert reachable(["127.0.0.1"] * 2, ["127.0.1.1"]) == ["127.0.0.1"] * 2
    assert interface_with("127.0.0.1") == "lo"


def test_a_worker_answers_calls_a_stranger_is_kept_out_and_a_loss_fails_what_is_open():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        address = server.getsockname()
        accepting = pool.submit(accept_workers, server, {1: "b"}, "token", 60)
        with socket.create_connection(address) as health_check:
            health_check.send(b"GET / HTTP")
        connect_to_leader(*address, 1, "guess", 60)
        worker = connect_to_leader(*address, 1, "token", 60)
        peers = Peers(accepting.result(), ["a", "b"])

    answered, left_open = peers.call(1, "add", x=1), peers.call(1, "wait")
    call = next(iter(worker))
    worker.send({"id": call["id"], "result": call["arguments"]["x"] + 1})
    assert answered.result(60) == 2
    worker.close()
    assert peers.events.get(timeout=60) == (1, None)
    for future in (left_open, peers.call(1, "later")):
        with pytest.raises(Failure, match="b: its processes have vanished"):
            future.result(60)


def test_both_ends_of_the_rendezvous_have_a_deadline():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with pytest.raises(Failure, match=r"b, c did not connect.*Allow all TCP"):
            accept_workers(server, {1: "b", 2: "c"}, "token", 0.1)
    with pytest.raises(Failure, match="the first node cannot be reached"):
        connect_to_leader(*address, 1, "token", 0)


def test_a_worker_gives_up_a_leader_that_is_connected_and_says_nothing(monkeypatch):
    monkeypatch.setattr("gpuflow.training.runner.peers.SILENCE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        assert list(connect_to_leader(*frozen.getsockname(), 1, "token", 0)) == []
