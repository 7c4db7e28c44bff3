import pytest

from gpuflow.training.runner.diagnosis import NodeJournal, first_cause

PEER_GONE = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer"
BUG = "ValueError: a bug"


def node(*ranks, launcher=(1, "ChildFailedError"), stopped=(), vanished=False):
    """Each rank is (number, exit code or None if it never reported, output, time)."""
    journal = NodeJournal(vanished=vanished, stopping=set(stopped))
    for rank, code, output, at in [*ranks, *([(None, *launcher, 99)] if launcher else [])]:
        journal.hear({"kind": "started", "rank": rank})
        if code is not None:
            ending = {"code": code, "output": output, "failed_at": at, "time": at}
            journal.hear({"kind": "ended", "rank": rank, **ending})
    return journal


CASES = {
    "an exception outranks its earlier echo": (
        [node((0, 1, PEER_GONE, 1)), node((1, 1, BUG, 2))],
        False,
        "b, rank 1 failed",
    ),
    "the first of two exceptions": (
        [node((0, 1, "TypeError", 2)), node((1, 1, BUG, 1))],
        False,
        BUG,
    ),
    "a signal outranks an earlier exception": (
        [node((0, 1, BUG, 1)), node((1, -9, "", 2))],
        True,
        "b, rank 1 was killed by SIGKILL",
    ),
    "vanished processes outrank an exception": (
        [node((0, 1, BUG, 1)), node((1, None, "", 0), launcher=None, vanished=True)],
        True,
        "b: its processes have vanished",
    ),
    "torchrun stopping a neighbour is no signal from outside": (
        [node((0, -15, "", 1), (1, 1, BUG, 2), stopped=[0])],
        False,
        BUG,
    ),
    "nor is its killing one that would not stop": (
        [node((0, None, "", 0), (1, 1, BUG, 2), stopped=[0])],
        False,
        BUG,
    ),
    "torchrun itself is signalled": (
        [
            node((0, 1, "OSError: broken pipe", 1)),
            node(
                (1, -15, "", 2), stopped=[1], launcher=(1, "SignalException: Process 7 got signal")
            ),
        ],
        True,
        "b was",
    ),
    "a rank's watcher is killed": ([node((0, None, "", 0))], True, "a, rank 0 was killed"),
    "an exception outranks the abort that it causes": (
        [node((0, -6, "terminate called", 1)), node((1, 1, BUG, 2))],
        False,
        BUG,
    ),
    "a crash alone": ([node((0, -11, "", 1))], True, "crashed with SIGSEGV"),
    "echoes alone are a network fault": ([node((0, 1, PEER_GONE, 1))], True, "lost contact"),
    "a command fails": ([node(launcher=(3, "usage"))], False, "a failed (exit 3):\nusage"),
    "a shell's child is killed": ([node(launcher=(137, ""))], True, "SIGKILL"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_failure_is_judged_across_all_nodes(case):
    nodes, retried, message = CASES[case]
    error = first_cause(dict(zip("ab", nodes, strict=False))).as_failure()
    assert (error.cause == "transient") == retried
    assert message in str(error)


def test_success_has_no_cause():
    assert first_cause({"a": node((0, 0, "", 1), launcher=(0, ""))}) is None
