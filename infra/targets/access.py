"""Gives an attempt's runners access to the store, if possible without the controller."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from gpuflow.core import clock
from gpuflow.core.errors import BadInput, GpuflowError, MustEnd, TryAgain
from gpuflow.core.progress import note
from gpuflow.core.run.checkpoints import Checkpoints
from gpuflow.core.store import Store, is_bucket, keys
from gpuflow.core.store.base import NO_BUCKET
from gpuflow.core.store.filesystems import ENDPOINT_SCHEMES
from gpuflow.core.units import duration
from gpuflow.training.formats.checkpoints import OTHER_PLACES
from gpuflow.training.formats.grant import Grant, Scope
from gpuflow.training.formats.launch import Launch, StoreKeys

RELAYED = "Checkpoints and the model go through this machine, which has to stay awake"
_TERMS = {
    "s3": "That takes an IAM user's keys. With a role or an SSO session all goes through this "
    "machine.",
    "az": "That takes a sign-in, and not an account's key. Their access lasts a week at most.",
    "gs": "This machine has to renew their access every hour.",
}
# A cloud's clock may differ from ours.
_SLACK_SECONDS = 120
_TRIAL_SCOPE = Scope([keys.probe("")], [keys.probe("")])


@dataclass
class Access:
    """The directions with which the runners reach the store."""

    grant: Grant | None = None
    # Of the files in the folders that a runner would otherwise list.
    sizes: dict[str, int] = field(default_factory=dict)
    # Why the nodes need the controller, if they do.
    problem: str | None = None

    def request(self, store: Store, is_controller: bool) -> dict[str, Any]:
        return {
            "location": store.location,
            "sees": is_controller and store.is_folder,
            "grant": self.grant and asdict(self.grant),
            "sizes": self.sizes,
        }


def open_access(store: Store, launch: Launch, new_grant: Callable[[], Grant]) -> Access:
    """Get the runners a grant, or else say why they have to go through the controller."""
    sizes = sizes_for(store, launch)
    try:
        grant = new_grant()
    except (TryAgain, MustEnd):
        raise
    except GpuflowError as error:
        return Access(sizes=sizes, problem=f"{RELAYED}: {error}")
    return Access(grant, sizes, _too_short(grant, launch.stop_at))


def hand_over(store: Store, launch: Launch, confirm: Callable[[], None]) -> None:
    """Make the launch's attempt the only one that may write, and drop what others left undone."""
    own = launch.keys
    store.write(own.current, own.attempt.encode())
    # A node on OCI cannot delete these.
    Checkpoints(store, launch.run_id).prune()
    for place in OTHER_PLACES if launch.program else ():
        Checkpoints(store, launch.run_id, place).prune()
    if store.location.startswith("oci://"):
        delete_unfinished_model(store, launch.run_id, confirm)


def delete_unfinished_model(store: Store, run_id: str, confirm: Callable[[], None]) -> None:
    """Delete a model that has no description, for an attempt that cannot do so itself.

    A runner deletes it only just before it stores its own. Until then, a paused owner may still
    write the description, which must not mark an empty folder as complete.
    """
    if store.read(keys.model_description(run_id)) is None:
        store.delete_as_owner(keys.of_run(run_id, keys.MODEL), confirm)


def sizes_for(store: Store, launch: Launch) -> dict[str, int]:
    """Return the files in the launch's own folders, since a node may list nothing."""
    own = launch.keys
    folders = filter(None, (own.checkpoints, own.model, own.champion))
    return {f"{top}/{name}": size for top in folders for name, size in store.sizes(top).items()}


def relayed(node: str, why: str) -> str:
    return f"{RELAYED}: {node} cannot use the bucket. {why}. Give it a route there."


def check_lasting_grant(store: Store, seconds: float) -> None:
    """Refuse to detach unless the nodes can have access to the store for the whole run."""
    if problem := why_no_lasting_grant(store.grant, _TRIAL_SCOPE, clock.now() + seconds):
        raise BadInput(cannot_detach(problem))


def why_no_lasting_grant(
    new_grant: Callable[[Scope, float], Grant], scope: Scope, until: float
) -> str | None:
    """Ask for a grant. Return why the nodes would need the controller before `until`, if so."""
    try:
        return _too_short(new_grant(scope, until), until)
    except TryAgain:
        raise
    except GpuflowError as error:
        return f"{RELAYED}: {error}"


def usual_scope(run_id: str) -> Scope:
    """Return what all launches of a run have in common, for a grant that is made before any."""
    names = keys.CHECKPOINTS, keys.MODEL, keys.DATASET, keys.CODE, keys.REQUIREMENTS
    checkpoints, model, dataset, code, requirements = (keys.of_run(run_id, name) for name in names)
    own = keys.attempt(run_id, 1), checkpoints, model, keys.SHARDS
    return StoreKeys(*own, dataset, code, requirements, pretrained=None, champion=None).scope


def require_no_controller(problem: str, detaches: bool) -> None:
    """Report a problem that ties the run to this process. For a run that detaches, raise."""
    if detaches:
        raise MustEnd(cannot_detach(problem))
    note(problem)


def cannot_detach(problem: str) -> str:
    return f"The run cannot be detached. {problem}"


def access_terms(location: str | None) -> str:
    """Describe how rented machines reach this store, for `gpuflow plan`."""
    if not location or not is_bucket(location):
        return f"{RELAYED}, so --detach is refused: {NO_BUCKET}"
    if location.startswith(ENDPOINT_SCHEMES):
        return f"{RELAYED}, so --detach is refused: {location} gives nodes no limited access."
    terms = _TERMS.get(location.partition("://")[0].replace("gcs", "gs"), "")
    return f"The nodes read and write {location} themselves. {terms}".strip()


def _too_short(grant: Grant, until: float) -> str | None:
    if grant.expires_at + _SLACK_SECONDS >= until:
        return None
    on_gcp = ", or run on GCP with the right to make a service account"
    return (
        f"The nodes' access to the store lasts {duration(grant.expires_at - clock.now())}, and "
        "this machine has to renew it. To do without that, set limits.max_duration no higher"
        f"{on_gcp if grant.api == 'gcs' else ''}."
    )
