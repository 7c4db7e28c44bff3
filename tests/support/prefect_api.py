"""Reads and changes a Prefect server's state, as its UI does."""

import time

import httpx


class Api:
    def __init__(self, url):
        self._client = httpx.Client(base_url=url, timeout=60)

    def get(self, path):
        return self._client.get(path).raise_for_status().json()

    def post(self, path, /, **body):
        # 503 is a locked database, on which Prefect's own clients try again too.
        for _ in range(100):
            if (response := self._client.post(path, json=body)).status_code != 503:
                break
            time.sleep(0.3)
        assert response.is_success, response.text
        return response.json()

    def deployment(self, full_name):
        response = self._client.get(f"deployments/name/{full_name}")
        return response.json() if response.is_success else None

    def start(self, full_name, **parameters):
        path = f"deployments/{self.deployment(full_name)['id']}/create_flow_run"
        return self.post(path, parameters=parameters)["id"]

    def state(self, flow_run_id):
        return self.get(f"flow_runs/{flow_run_id}")["state_name"]

    def runs(self, flow, *states):
        of_state = {"state": {"name": {"any_": states}}}
        return self.post("flow_runs/filter", flows={"name": {"any_": [flow]}}, flow_runs=of_state)

    def events(self, job_name):
        """Those of gpuflow about a job, oldest first."""
        wanted = {"resource": {"id": [f"gpuflow.job.{job_name}"]}, "order": "ASC"}
        return self.post("events/filter", filter=wanted)["events"]

    def all_about(self, flow_run_id):
        own = {"flow_run_id": {"any_": [flow_run_id]}}
        return {
            "run": self.get(f"flow_runs/{flow_run_id}"),
            "logs": self.post("logs/filter", logs=own),
            "artifacts": self.post("artifacts/filter", artifacts=own),
        }
