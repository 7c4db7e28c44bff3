"""All that the stand-in clouds hold. The provider plugin and the APIs both go by it.

It is as awkward as a cloud: listings lag, come in pages and keep what has ended, deleting takes
time, and what is in use cannot be deleted.
"""

import json
import threading
import time
from dataclasses import dataclass, field

from support.waiting import wait_for

LAG_SECONDS = 0.3
PAGE = 2


class Refusal(Exception):
    def __init__(self, status, code, message=""):
        super().__init__(f"{status}-{code}, {message}")
        self.status, self.code, self.message = status, code, message


@dataclass(eq=False)
class Entry:
    cloud: str
    # The class's name in Pulumi, such as Instance.
    kind: str
    id: str
    inputs: dict
    region: str = ""
    zone: str = ""
    tags: dict = field(default_factory=dict)
    outputs: dict = field(default_factory=dict)
    # What cannot be deleted while this exists, and what it is deleted with.
    holds: set = field(default_factory=set)
    owner: str = ""
    # running, stopped, going or gone.
    state: str = "running"
    since: float = field(default_factory=time.time)
    expires_at: float = float("inf")
    # For an instance: the options of its test host, and what a poweroff does to it.
    machine: dict | None = None
    is_public: bool = True
    ends_on_poweroff: bool = False
    host: object = None
    # The kind of entry that its disk becomes, if that is to outlive it.
    leaves_disk: str | None = None

    @property
    def addresses(self):
        """Private, then public. This machine has a route only to the second network."""
        address = self.host.address
        return (
            (address.replace("198.18.", "198.19."), address) if self.is_public else (address, None)
        )


class Ledger:
    def __init__(self, network, clouds):
        self.network, self.entries, self._clouds = network, [], clouds
        # Each is called with an event and an entry, and may wait or raise a Refusal.
        self.hooks = []
        # More files for the hosts' stand-in, or other options for them.
        self.faults, self.host_options = {}, {}
        self.closed = threading.Event()
        self._lock, self._booting = threading.RLock(), set()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)
        self._clock.start()

    @property
    def left(self):
        return [entry for entry in self.entries if entry.state != "gone"]

    def instances(self, state=None):
        return [e for e in self.entries if e.kind == "Instance" and state in (None, e.state)]

    def on(self, event, action, kind="Instance", times=1, when=lambda entry: True):
        """Events: creating, created, deleting, and a job's starting, which have an entry.

        In its place, listing and asking have the cloud's name, submitting the zone's, and
        browsing a path.
        """
        left = [times]

        def hook(happened, entry):
            with self._lock:
                is_due = happened == event and getattr(entry, "kind", kind) == kind
                if not (is_due and left[0] > 0 and when(entry)):
                    return
                left[0] -= 1
            if isinstance(action, Exception):
                raise action
            action(entry)

        self.hooks.append(hook)

    def get(self, id):
        return next((e for e in reversed(self.entries) if e.id == id), None)

    def create(self, token, inputs, settings):
        cloud, _, kind = token.split(":")
        entry = self.entry_for(cloud, kind, inputs, settings)
        self.add(entry)
        return {"id": entry.id, "outputs": entry.outputs}

    def entry_for(self, cloud, kind, inputs, settings):
        return self._clouds[cloud].entry_for(self, kind, inputs, settings)

    def add(self, entry):
        self.happen("creating", entry)
        if self.closed.is_set() or self.exists(entry.id):
            raise Refusal(409, "alreadyExists", entry.id)
        text = json.dumps(entry.inputs)
        named = {other.id for other in self.entries if f'"{other.id}"' in text}
        if missing := [id for id in named | entry.holds if not self.exists(id)]:
            raise Refusal(404, "NotFound", missing[0])
        entry.holds |= self._clouds[entry.cloud].held_by(entry, [*map(self.get, named)])
        entry.since = time.time()
        self._booting.add(entry)
        try:
            self._boot(entry)
            self.entries.append(entry)
        finally:
            self._booting.discard(entry)
        self.happen("created", entry)
        self._clouds[entry.cloud].after_create(self, entry)

    def _boot(self, entry):
        if entry.machine is not None:
            faults = entry.machine["faults"] | self.faults
            (entry.host,) = self.network.add(
                **entry.machine | self.host_options | {"faults": faults}
            )
            if entry.is_public:
                private = f"{entry.addresses[0]}/24"
                entry.host.in_network("ip", "address", "add", private, "dev", "eth7")

    def exists(self, id):
        return (entry := self.get(id)) is not None and entry.state != "gone"

    def update(self, id, inputs):
        if self.get(id).kind != "Eip":
            raise Refusal(400, "Immutable", id)
        self.get(id).inputs = inputs

    def delete(self, id):
        if not self.exists(id):
            raise Refusal(404, "NotFound", id)
        entry = self.get(id)
        self.happen("deleting", entry)
        with self._lock:
            if users := [e.id for e in self.left if id in e.holds and e.owner != id]:
                raise Refusal(409, "DependencyViolation", f"{id} is in use by {users[0]}")
        self.end(entry)

    def delete_and_wait(self, id):
        self.delete(id)
        while self.exists(id):
            time.sleep(0.02)

    def end(self, entry):
        """What the cloud does by itself too, at a deadline or to a spot machine."""
        with self._lock:
            if entry.state in ("going", "gone"):
                return
            entry.state, entry.expires_at = "going", time.time() + LAG_SECONDS * bool(entry.host)
        if entry.leaves_disk:
            inputs = {"compartmentId": entry.inputs.get("compartmentId")}
            where = entry.region, entry.zone, entry.tags
            disk = Entry(entry.cloud, entry.leaves_disk, f"disk-{entry.id}", inputs, *where)
            disk.since = 0
            self.entries.append(disk)
        if entry.host:
            entry.host.stop()
        for part in self.left:
            if part.owner == entry.id:
                self.end(part)
        if not entry.host:
            entry.state = "gone"

    def stop(self, entry):
        entry.state, entry.expires_at = "stopped", float("inf")
        entry.host.stop()

    def start(self, entry, expires_at=float("inf")):
        self.happen("starting", entry)
        if entry.state != "stopped":
            raise Refusal(409, "IncorrectInstanceState", entry.id)
        entry.host.stop()
        (entry.host.state / "powered-off").unlink(missing_ok=True)
        entry.host.start(is_awaited=False)
        entry.state, entry.expires_at = "running", expires_at

    def page(self, cloud, kind, start, wanted=lambda entry: True):
        """Some entries, and where the next page starts."""
        self.happen("listing", cloud)
        # So that the lag is LAG_SECONDS however busy this machine is.
        wait_for(lambda: not self._booting)
        known = [e for e in self.entries if (e.cloud, e.kind) == (cloud, kind)]
        listed = [e for e in known if time.time() - e.since > LAG_SECONDS and wanted(e)]
        start = int(start or 0)
        return listed[start : start + PAGE], str(start + PAGE) if listed[start + PAGE :] else None

    def close(self):
        self.closed.set()
        self._clock.join()

    def happen(self, event, entry):
        for hook in self.hooks:
            hook(event, entry)

    def _keep_time(self):
        while not self.closed.wait(0.05):
            for entry in self.left:
                is_off = entry.host and entry.host.is_powered_off and entry.state == "running"
                is_due = time.time() > entry.expires_at
                if entry.state == "going" and is_due:
                    entry.state = "gone"
                elif is_off and not entry.ends_on_poweroff:
                    entry.state, entry.expires_at = "stopped", float("inf")
                elif is_off or is_due:
                    self.end(entry)
