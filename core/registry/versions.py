"""Keeps a job's model versions, and records which of them is its champion.

Both are series of numbered entries, each made by an exclusive create. The champion is named by the
last promotion, so of two promotions based on the same champion only one succeeds.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Literal, TypeVar

from pydantic import BaseModel

from gpuflow.core.errors import BadInput
from gpuflow.core.job.problems import suggestion
from gpuflow.core.job.schema import NAME_PATTERN
from gpuflow.core.store import Store, keys
from gpuflow.training.formats.files import FormatError, dump_versioned
from gpuflow.training.formats.model import may_be_model

FORMAT = 1
_Entry = TypeVar("_Entry", bound=BaseModel)


class Version(BaseModel):
    version: int
    run_id: str
    created_at: datetime
    metrics: dict[str, float]
    data_version: str | None
    # Of the run's data, code and settings. None if gpuflow does not see all of them.
    fingerprint: str | None
    is_script: bool

    @property
    def folder(self) -> str:
        return keys.of_run(self.run_id, keys.MODEL)


class Promotion(BaseModel):
    number: int
    version: int
    by: Literal["gate", "hand"]
    at: datetime
    # The oldest records of format 1 have neither.
    who: str | None = None
    why: str | None = None
    # No run may then promote another.
    pinned: bool = False


class Versions:
    def __init__(self, store: Store, name: str) -> None:
        self._store, self.name = store, name

    @classmethod
    def of_known_job(cls, store: Store, name: str) -> Versions:
        if not cls.exist(store, name):
            known = store.children(keys.MODELS)
            hint = suggestion(name, known) or " If the job names a store, pass --store."
            raise BadInput(f"No job named {name} has a model in {store.location}.{hint}")
        return cls(store, name)

    @staticmethod
    def exist(store: Store, name: str) -> bool:
        return bool(NAME_PATTERN.fullmatch(name) and store.children(keys.of_model(name)))

    def all(self) -> list[Version]:
        """Return all versions, newest first."""
        return [self._read(Version, "versions", n) for n in reversed(self._numbers("versions"))]

    def newest_number(self) -> int:
        return max(self._numbers("versions"), default=0)

    def get(self, number: int) -> Version:
        if number not in self._numbers("versions"):
            raise BadInput(
                f"{self.name} has no version {number}. `gpuflow models {self.name}` lists them."
            )
        return self._read(Version, "versions", number)

    def add(self, draft: Version) -> Version:
        """Register a version under the next number, unless its run has one already."""
        while True:
            known = self.all()
            if own := next((each for each in known if each.run_id == draft.run_id), None):
                return own
            version = draft.model_copy(update={"version": known[0].version + 1 if known else 1})
            if self._create("versions", version.version, version):
                return version

    def promotions(self) -> list[Promotion]:
        """Return all promotions, oldest first."""
        return [self._read(Promotion, "promotions", n) for n in self._numbers("promotions")]

    def last_promotion(self) -> Promotion | None:
        numbers = self._numbers("promotions")
        return self._read(Promotion, "promotions", numbers[-1]) if numbers else None

    def champion(self) -> Version | None:
        last = self.last_promotion()
        return self.get(last.version) if last else None

    def promote(
        self,
        version: int,
        after: Promotion | None,
        by: Literal["gate", "hand"],
        who: str | None = None,
        why: str | None = None,
        pinned: bool = False,
    ) -> bool:
        """Make the version the champion. Return False if `after` is not the last promotion."""
        number = after.number + 1 if after else 1
        entry = Promotion(
            number=number,
            version=version,
            by=by,
            at=datetime.now(UTC),
            who=who,
            why=why,
            pinned=pinned,
        )
        return self._create("promotions", number, entry)

    def may_hold_model(self, version: Version) -> bool:
        return not version.is_script or may_be_model(self._store.sizes(version.folder))

    def require_model(self, version: Version) -> None:
        if self._store.read(keys.model_description(version.run_id)) is None:
            raise BadInput(
                f"The model of {self.name}@{version.version} is gone from "
                f"{self._store.url(version.folder)}. Restore it, or promote another version."
            )

    def _numbers(self, series: str) -> list[int]:
        names = self._store.children(keys.of_model(self.name, series))
        return sorted(int(name[:-5]) for name in names if name.removesuffix(".json").isdigit())

    def _key(self, series: str, number: int) -> str:
        return keys.of_model(self.name, series, f"{number:06d}.json")

    def _create(self, series: str, number: int, entry: BaseModel) -> bool:
        content = dump_versioned(entry.model_dump(mode="json"), FORMAT)
        return self._store.create(self._key(series, number), content)

    def _read(self, kind: type[_Entry], series: str, number: int) -> _Entry:
        if (entry := self._store.load(key := self._key(series, number), kind, FORMAT)) is None:
            raise FormatError(f"{self._store.url(key)} has gone from the store")
        return entry
