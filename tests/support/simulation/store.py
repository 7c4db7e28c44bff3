"""A store in memory, as a bucket or as a folder on the controller."""

from gpuflow.core.errors import TryAgain
from gpuflow.core.store import Store
from gpuflow.training.formats.grant import Grant


class MemoryStore(Store):
    poll_seconds = 30

    def __init__(self, world, is_folder):
        self._world, self.is_folder = world, is_folder
        self.location = "/store" if is_folder else "gs://bucket/store"
        self.files = {}

    def read(self, key):
        self._reach("read", key)
        return self.files.get(key)

    def write(self, key, data):
        self._reach("write", key)
        self._world.rules.before_change(key, data)
        self.files[key] = data

    def create(self, key, data):
        self._reach("create", key)
        if key in self.files:
            return False
        self._world.rules.before_change(key, data)
        self.files[key] = data
        return True

    def delete(self, key):
        self._reach("delete", key)
        for name in [key] if key in self.files else self.below(key):
            self._world.rules.before_change(name, None)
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
        raise NotImplementedError("The simulated job has no large files")

    upload = create_from = fetched

    def _reach(self, verb, key):
        self._world.step(verb, key)
        if self._world.has("store outage") or (not self.is_folder and self._world.is_offline()):
            raise TryAgain("The store cannot be reached")
