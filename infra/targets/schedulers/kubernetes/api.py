"""Calls the Kubernetes API for one namespace, with objects as plain data, as `plan` shows them."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kubernetes import client, config
from urllib3.exceptions import HTTPError

from gpuflow.core import clock
from gpuflow.core.errors import GpuflowError, SignInLapsed, TryAgain
from gpuflow.infra.targets.schedulers.kubernetes.manifest import Object

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_SECONDS = 10, 60
_CONFLICT_PAUSE_SECONDS, _CONFLICT_SECONDS = 0.2, 10
_GROUPS = {"jobs": "apis/batch/v1"}
_FORBIDDEN = "Ask the cluster's administrator, and see the Role in docs/kubernetes.md."
_SIGN_IN = (
    "Sign in to the cluster again, as with `aws sso login` or `gcloud auth login`, so that "
    "`kubectl get jobs` works."
)


class Refused(GpuflowError):
    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class _Conflict(TryAgain):
    """Another change has come between, as to the namespace's quota. Nothing was created."""


class Namespace:
    """Calls block."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings, self.context = settings, settings["context"]
        self._connect()

    def _connect(self) -> None:
        """Connect by the kubeconfig or, in a pod that has none, by its service account."""
        settings, own = self._settings, client.Configuration()
        file = settings["kubeconfig"] or os.environ.get("KUBECONFIG", "~/.kube/config")
        has_file = any(Path(each).expanduser().is_file() for each in file.split(os.pathsep))
        try:
            if not has_file and not self.context and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(own)
                usual = _OWN_NAMESPACE.read_text().strip()
            else:
                usual = self._load(file, own)
        except (config.ConfigException, OSError) as error:
            raise GpuflowError(
                f"The kubeconfig {file} cannot be used: {error} Correct target.kubeconfig or "
                "target.context."
            ) from None
        own.retries = 0
        self.name: str = settings["namespace"] or usual
        self.server: str = own.host
        self.client, self._has_lapsed = client.ApiClient(own), False

    def __str__(self) -> str:
        return f"the namespace {self.name} at {self.server}"

    def create(self, made: Object, **query: str) -> Object:
        path = self._path(f"{made['kind'].lower()}s")
        return self.call("POST", path, made, fieldValidation="Strict", **query)

    def ensure(self, made: Object) -> None:
        """Create an object. If it exists, an earlier call of ours made it and lost the reply."""
        for _ in clock.Polls(_CONFLICT_PAUSE_SECONDS, _CONFLICT_SECONDS):
            try:
                self.create(made)
                return
            except _Conflict as error:
                conflict = error
            except Refused as refusal:
                if refusal.status != 409:
                    raise
                return
        raise conflict

    def get(self, kind: str, name: str) -> Object | None:
        return self._unless_absent("GET", self._path(kind, name))

    def find(self, kind: str, **selectors: str) -> list[Object]:
        return list(self.call("GET", self._path(kind), None, **selectors)["items"])

    def patch(self, kind: str, name: str, changes: Object) -> None:
        self.call("PATCH", self._path(kind, name), changes)

    def delete(self, kind: str, name: str, **query: str) -> None:
        self._unless_absent("DELETE", self._path(kind, name), **query)

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        form = "application/merge-patch+json" if method == "PATCH" else "application/json"
        if self._has_lapsed:
            # The client never renews a plugin's certificate, nor reads the kubeconfig again.
            self._connect()
        try:
            request = self.client.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Content-Type": form, "Accept": "application/json"},
                body=body,
                auth_settings=["BearerToken"],
            )
            response = self.client.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
            data = response.read()
        except (HTTPError, client.ApiException, OSError) as error:
            raise TryAgain(f"Kubernetes cannot be reached at {self.server}: {error}") from None
        if response.status < 300:
            return dict(json.loads(data))
        answer = json.loads(data) if data[:1] == b"{" else {}
        said = answer.get("message") or data.decode(errors="replace")
        if response.status >= 500 or response.status == 429:
            raise TryAgain(f"Kubernetes has failed at {self.server}: {said}")
        if answer.get("reason") == "Conflict":
            raise _Conflict(f"Kubernetes is busy at {self.server}: {said}")
        # When a sign-in plugin fails, the client goes on with its old token or with none.
        if response.status == 401 or "system:anonymous" in said:
            self._has_lapsed = True
            raise SignInLapsed(f"Kubernetes refuses: {said}\n{_SIGN_IN}")
        remedy = _FORBIDDEN if response.status == 403 else "Correct the job's target."
        raise Refused(f"Kubernetes refuses: {said}\n{remedy}", response.status)

    def _load(self, file: str, own: Any) -> str:
        """Load the kubeconfig, and return its context's namespace."""
        merged = config.kube_config.KubeConfigMerger(file)
        if merged.config is None:
            raise config.ConfigException("It is absent or empty.")
        # A refreshed token has to be saved, as the old one may then be void.
        loader = config.kube_config.KubeConfigLoader(
            merged.config, self.context, config_base_path=None, config_persister=merged.save_changes
        )
        loader.load_and_set(own)
        self.context = loader.current_context["name"]
        return str(loader.current_context["context"].get("namespace", "default"))

    def _unless_absent(self, method: str, path: str, **query: str) -> Object | None:
        try:
            return self.call(method, path, None, **query)
        except Refused as refusal:
            if refusal.status != 404:
                raise
        return None

    def _path(self, kind: str, *name: str) -> str:
        return "/".join(["", _GROUPS.get(kind, "api/v1"), "namespaces", self.name, kind, *name])
