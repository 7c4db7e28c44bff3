"""What a cluster's record holds of one try in one zone."""

from __future__ import annotations

from pydantic import Field

from gpuflow.core.run.cluster import Lenient, Place


class Machine(Lenient):
    id: str
    private_address: str | None = None
    public_address: str | None = None
    # Our folder there, once it has answered.
    root: str = ""


class ZoneState(Lenient):
    number: int
    place: Place
    zone: str
    deadline: int
    known: dict[str, str]
    # The keys are derived from the salt. The public one shows whether a passphrase is right.
    salt: str
    login_public: str
    # The nodes that it is to have, with their machines once the cloud lists them.
    nodes: dict[str, Machine | None] = Field(default_factory=dict)
    # On a managed platform.
    job_id: str | None = None
    # Set from before a create until it has succeeded: there may be things that no state knows.
    is_creating: bool = True
    # A create has failed, and the run went on with fewer nodes.
    had_failed_create: bool = False
