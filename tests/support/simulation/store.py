"""A store in memory: a bucket, a folder on the controller, or a folder of the staging bucket."""

from collections import Counter
from contextlib import nullcontext
from types import SimpleNamespace

from gpuflow.core import clock
from gpuflow.core.errors import TryAgain
from gpuflow.core.store import Store
from gpuflow.training.formats.grant import Grant


class MemoryStore(Store):
    poll_seconds = 30

    def __init__(self, world, location):
        self._world, self.location, self.is_folder = world, location, location == "/store"
        self.files = {}
        # How often each folder has been removed, and how often its scratch files have.
        self._removals, self._sweeps = Counter(), Counter()

    def read(self, key):
        self._reach("read", key)
        return self.files.get(key)

    def write(self, key, data):
        self._reach("write", key)
        self._world.rules.before_change(self, key, data)
        self.files[key] = data

    def create(self, key, data):
        self._reach("create", key)
        return self._add(key, data)

    def create_as_owner(self, key, data, confirm):
        """As the folder store does, whose scratch file goes when the folder is removed."""
        if not self.is_folder:
            return super().create_as_owner(key, data, confirm)
        before = self._sweeps[folder := key.rpartition("/")[0]]
        confirm()
        self._reach("create", key)
        if self._sweeps[folder] != before:
            confirm()
            raise FileNotFoundError(key)
        return self._add(key, data)

    def _add(self, key, data):
        if key in self.files:
            return False
        self._world.rules.before_change(self, key, data)
        self.files[key] = data
        return True

    def delete(self, key):
        self._reach("delete", key)
        self._remove(key)

    def delete_as_owner(self, key, confirm):
        """As the folder store does, which holds the folder open."""
        if not self.is_folder or key in self.files:
            return super().delete_as_owner(key, confirm)
        before = self._removals[key]
        confirm()
        self._reach("delete", f"{key}/*.partial")
        self._sweeps[key] += self._removals[key] == before
        confirm()
        self._reach("delete", key)
        if self._removals[key] == before:
            self._remove(key)

    def _remove(self, key):
        self._removals[key] += 1
        self._sweeps[key] += 1
        for name in [key] if key in self.files else self.below(key):
            self._world.rules.before_change(self, name, None)
            del self.files[name]

    def children(self, prefix):
        self._reach("list", prefix)
        return sorted({key[len(prefix) + 1 :].partition("/")[0] for key in self.below(prefix)})

    def sizes(self, prefix):
        self._reach("list", prefix)
        return {key[len(prefix) + 1 :]: len(self.files[key]) for key in self.below(prefix)}

    def grant(self, scope, until):
        return super().grant(scope, until) if self.is_folder else Grant("gcs", until, {})

    def below(self, prefix):
        top = f"{prefix}/"
        return [key for key in self.files if key.startswith(top)]

    def fetched(self, key):
        data = self.read(key)
        return nullcontext(SimpleNamespace(data=data, exists=lambda: data is not None))

    def upload(self, path, key):
        self.write(key, path.data)

    def create_from(self, path, key):
        return self.create(key, path.data)

    def _reach(self, verb, key):
        self._world.step(verb, key)
        if self._world.has("store outage") or (not self.is_folder and self._world.is_offline()):
            raise TryAgain("The store cannot be reached")
        is_staging = self is not self._world.store and not hasattr(clock.current(), "runner")
        if is_staging and self._world.has("lapsed sign-in"):
            raise TryAgain("Sign in again")
