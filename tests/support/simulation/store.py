"""A store in memory: a bucket, a folder on the controller, or a folder of the staging bucket."""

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

    def read(self, key):
        self._reach("read", key)
        return self.files.get(key)

    def write(self, key, data):
        self._reach("write", key)
        self._world.rules.before_change(self, key, data)
        self.files[key] = data

    def create(self, key, data):
        self._reach("create", key)
        if key in self.files:
            return False
        self._world.rules.before_change(self, key, data)
        self.files[key] = data
        return True

    def delete(self, key):
        self._reach("delete", key)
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
