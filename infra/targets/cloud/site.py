"""One try in one zone, at machines or at a managed job: what both have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gpuflow.core.errors import GpuflowError, NoCapacity, describe
from gpuflow.core.job.clouds import RentedTarget
from gpuflow.core.progress import note
from gpuflow.core.units import duration
from gpuflow.infra.pulumi.resources import Resource
from gpuflow.infra.pulumi.stack import PulumiFailed, Stack
from gpuflow.infra.remote.node import Node
from gpuflow.infra.targets.cloud.accounts import Session
from gpuflow.infra.targets.cloud.contract import CloudResource
from gpuflow.infra.targets.cloud.errors import diagnostics
from gpuflow.infra.targets.cloud.keys import Keys, passphrase
from gpuflow.infra.targets.cloud.placement import SiteRecord
from gpuflow.infra.targets.cloud.sweep import settled_at, sweep
from gpuflow.infra.targets.registry import vendor_of
from gpuflow.training.formats.redaction import redactor

_DESTROY_SECONDS = 600


@dataclass(frozen=True)
class Belonging:
    """Whose a site is."""

    store_id: str
    run_id: str
    stack: Stack


class LiveSite(ABC):
    def __init__(self, target: RentedTarget, record: SiteRecord, belonging: Belonging) -> None:
        self.record, self._session, self._stack = record, Session(record.place), belonging.stack
        self._ids = belonging.store_id, belonging.run_id
        self._errors, self._create_seconds = vendor_of(target.kind).errors, target.create_timeout
        self._where = f"{target.kind} {record.zone}"
        # Whether anything that bills is known to have existed.
        self.has_billed = not record.is_creating or any(record.nodes.values())

    @abstractmethod
    async def create(self, save: Callable[[], None]) -> None:
        """Raises NoCapacity if this zone will not do, and so may `gather`."""

    @abstractmethod
    async def why_unusable(self) -> str | None:
        """For a site that an earlier try or owner has made."""

    @abstractmethod
    async def gather(self, save: Callable[[], None], replacements: int) -> Sequence[Node]:
        """Wait until it is ready for use, and return its nodes."""

    async def attach(self) -> Sequence[Node]:
        return []

    @abstractmethod
    async def check(self, after_failure: bool) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    async def remove(self) -> None:
        """Returns only once the cloud lists nothing of the run's."""

        def bills(found: CloudResource) -> bool:
            self.has_billed |= found.bills
            return found.bills

        self.close()
        await self._stack.end_processes()
        not_before = settled_at() if self._may_be_unlisted() else 0
        # First what bills, since a destroy knows only what is in its state, and would wait for
        # a network that an unknown machine still uses.
        try:
            await sweep(self._session, *self._ids, not_before, only=bills)
        except GpuflowError:
            self.has_billed = True
        else:
            not_before = 0
        await self._destroy()
        await sweep(self._session, *self._ids, not_before)
        await self._stack.forget()

    @abstractmethod
    def _may_be_unlisted(self) -> bool:
        """Whether something may exist, or come to, that listings do not show yet."""

    @cached_property
    def _keys(self) -> Keys:
        return Keys.derive(passphrase(), self.record.salt)

    def _has_keys(self) -> bool:
        return self._keys.login_public == self.record.login_public

    async def _up(self, resources: list[Resource], secret: str = "") -> None:
        try:
            await self._stack.up(resources, passphrase(), self._create_seconds)
        except TimeoutError:
            raise self._too_slow() from None
        except PulumiFailed as failure:
            # A provider may quote its request, in which a boot script is plain or in base64.
            said = redactor([secret])(diagnostics(str(failure)))
            said = re.sub(r"[A-Za-z0-9+/]{400,}=*", "***", said)
            raise self._errors.classify(self._where, said, GpuflowError) from None
        self.has_billed = True

    def _too_slow(self) -> NoCapacity:
        waited = duration(self._create_seconds)
        return NoCapacity(
            f"{self._where} has not made the machines in {waited} (target.create_timeout)"
        )

    async def _destroy(self) -> None:
        """It may fail, for the listing has the last word."""
        try:
            if not await self._stack.exists():
                return
            if self._has_keys():
                await self._stack.destroy(passphrase(), _DESTROY_SECONDS)
            else:
                note("This machine lacks the run's passphrase, so all is deleted by its tags")
        except Exception as error:
            why = diagnostics(str(error)) if isinstance(error, PulumiFailed) else describe(error)
            note(f"Pulumi's destroy failed, so all is deleted by its tags: {why}")
