import time

from gpuflow.core.clock import Clock


class ShiftedClock(Clock):
    """The system's clock, which a test can put forward."""

    ahead = 0

    def now(self):
        return time.time() + self.ahead


def wait_for(condition, seconds=120):
    """The condition's first true value. The limit only ends a test that would hang."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"Still waiting after {seconds} s"
        time.sleep(0.05)
    return value
