"""Keeps every test on this machine and in folders of its own."""

import gc
import ipaddress
import os
import shutil
import sys
import tempfile
import uuid
from contextlib import ExitStack, closing, nullcontext
from itertools import groupby
from pathlib import Path

import pytest

SHARED_MNIST = Path(__file__).parents[2] / "shared" / "data" / "mnist"
# The only reasons for which CI may skip a test.
EXCUSES = ("needs an NVIDIA GPU", "needs the MNIST files")

SHARED_PREFECT = "GPUFLOW_TEST_PREFECT_URL"
TOOLS = Path(__file__).parents[1] / ".tools"
SIGN_INS = ("PREFECT_", "AWS_", "GOOGLE_", "CLOUDSDK_", "OCI", "PULUMI_", "DATABRICKS_", "MLFLOW_")
SIGN_INS += "AZURE_", "ARM_", "RUNPOD_"

for name in [name for name in os.environ if name.startswith(SIGN_INS)]:
    del os.environ[name]
os.environ.update(
    PREFECT_HOME=tempfile.mkdtemp(prefix="gpuflow-tests-prefect-"),
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    DO_NOT_TRACK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    NO_GCE_CHECK="true",
    CLOUDSDK_CONFIG=os.devnull,
    OCI_CONFIG_FILE=os.devnull,
    OCI_CLI_RC_FILE=os.devnull,
    AZURE_CONFIG_DIR=os.devnull,
    # No other kind of sign-in is tried, so the metadata address is never asked.
    AZURE_TOKEN_CREDENTIALS="EnvironmentCredential",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    CHECKPOINT_DISABLE="1",
    # Nothing listens there.
    GPUHUNT_CATALOG_URL="http://127.0.0.1:9",
    HF_HUB_OFFLINE="1",
    UV_OFFLINE="1",
    UV_NO_CACHE="1",
)
_prefect_home = os.environ["PREFECT_HOME"]
# Set aside for benchmarks (RFC 2544), and used here for test hosts.
TEST_HOSTS = ipaddress.ip_network("198.18.0.0/15")


def _refuse_other_hosts(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
        address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
        if not address.is_loopback and address not in TEST_HOSTS:
            raise RuntimeError(f"A test tried to connect to {host}")


sys.addaudithook(_refuse_other_hosts)


gc.set_threshold(50_000)
_for_all_workers = ExitStack()


def pytest_configure(config):
    """A Prefect server takes many seconds to start, so xdist's workers share one."""
    if getattr(config.option, "numprocesses", None) and "not slow" not in config.option.markexpr:
        sys.path.insert(0, str(Path(__file__).parent))
        from support.servers import FEWER_SERVICES, prefect_server

        server = prefect_server(*FEWER_SERVICES, wait=False)
        os.environ[SHARED_PREFECT] = _for_all_workers.enter_context(server)


def pytest_unconfigure():
    _for_all_workers.close()
    shutil.rmtree(_prefect_home, ignore_errors=True)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Order the tests so that each of xdist's workers ends with a share of the simulation.

    Each takes one stretch of the list. The test beds wait much, so if they came last, they would
    leave the cores idle.
    """
    simulated = [each for each in items if each.path.name == "test_simulation.py"]
    shares = [[] for _ in range(int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))]
    for path, tests in groupby(items, lambda each: each.path):
        if path.name != "test_simulation.py":
            min(shares, key=len).extend(tests)
    for each in simulated:
        min(shares, key=len).append(each)
    items[:] = [each for share in shares for each in share]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(EXCUSES[0])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    excused = any(excuse in str(report.longrepr) for excuse in EXCUSES)
    if report.skipped and os.environ.get("CI") and not excused:
        report.outcome, report.longrepr = "failed", f"CI may not skip this: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUFLOW_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def store(home):
    from gpuflow.core.store import open_store

    return open_store(None)


@pytest.fixture
def clock():
    """The controller's idea of the time."""
    from gpuflow.core.clock import using
    from support.waiting import ShiftedClock

    with using(shifted := ShiftedClock()):
        yield shifted


@pytest.fixture
def mnist():
    folder = Path(os.environ.get("GPUFLOW_TEST_MNIST", SHARED_MNIST))
    if not folder.is_dir():
        pytest.skip(f"{EXCUSES[1]}: set GPUFLOW_TEST_MNIST to their folder")
    return folder


@pytest.fixture(scope="session")
def prefect_url():
    from support.servers import prefect_server, wait_until_up

    shared = os.environ.get(SHARED_PREFECT)
    with nullcontext(shared) if shared else prefect_server() as url:
        wait_until_up(f"{url}/health")
        yield url
        if "prefect.logging.handlers" in sys.modules:
            sys.modules["prefect.logging.handlers"].APILogWorker.drain_all(timeout=10)


@pytest.fixture
def gpuflow(prefect_url, home, tmp_path):
    """The installed command, with a Prefect server. No test may leave a process behind."""
    from support.command import Command

    with Command(home, tmp_path, PREFECT_API_URL=prefect_url) as command:
        yield command


@pytest.fixture
def api(prefect_url):
    from support.prefect_api import Api

    return Api(prefect_url)


@pytest.fixture
def notified(in_process):
    """A notification block, with the messages that reach it. Its address holds a secret."""
    from prefect.blocks.notifications import CustomWebhookNotificationBlock

    from support.servers import webhook

    with webhook() as (url, received):
        CustomWebhookNotificationBlock(
            name="team",
            url=url + "/{{token}}",
            json_data={"subject": "{{subject}}", "body": "{{body}}"},
            secrets={"token": "planted-hook-token"},
        ).save(name := uuid.uuid4().hex)
        yield f"custom-webhook/{name}", received


@pytest.fixture(scope="session")
def s3_endpoint():
    from support.servers import s3_server

    with s3_server() as url:
        yield url


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    from support.servers import new_bucket

    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
    return new_bucket()


@pytest.fixture(scope="session")
def undisturbed(prefect_url, tmp_path_factory):
    """The weights that FaultyJob gives with no fault. Computed once for all workers."""
    from filelock import FileLock

    from support.command import Command
    from support.faults import FaultyJob, weights_of

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def weights(strategy):
        known = shared / f"undisturbed-{strategy}"
        with FileLock(known.with_suffix(".lock")):
            if not known.exists():
                folder = tmp_path_factory.mktemp("undisturbed")
                with Command(folder / "home", folder, PREFECT_API_URL=prefect_url) as gpuflow:
                    job = FaultyJob(gpuflow, strategy)
                    known.write_bytes(weights_of(gpuflow("run", job.path, "--json").json))
        return known.read_bytes()

    return weights


@pytest.fixture
def network():
    from support.hosts import Network, why_unavailable

    if reason := why_unavailable():
        pytest.skip(reason)
    with Network() as hosts:
        yield hosts


@pytest.fixture(scope="session")
def tools():
    if not (TOOLS / "npm/installed").exists():
        pytest.skip("needs Pulumi, OpenTofu and Azurite: `make test` with micromamba and npm")
    return TOOLS


@pytest.fixture
def cloud(network, tools, tmp_path, monkeypatch):
    """Stand-ins for all clouds and platforms, whose machines are test hosts."""
    from support.cloud.impatient import WAITS
    from support.cloud.world import World

    with closing(World(network, tmp_path / "cloud", tools)) as world:
        for name in ("https_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        for name, value in world.environment.items():
            monkeypatch.setenv(name, value)
        for path, seconds in WAITS.items():
            monkeypatch.setattr(path, seconds)
        if s3fs := sys.modules.get("s3fs"):
            # Each has the address of its own test's server.
            s3fs.S3FileSystem.clear_instance_cache()
        if connections := sys.modules.get("gpuflow.training.runner.connections"):
            # Each test's server has an authority of its own.
            connections._certificates.cache_clear()
        if azure := sys.modules.get("gpuflow.core.store.azure"):
            azure.BlobFileSystem.clear_instance_cache()
        yield world


@pytest.fixture
def impatient(gpuflow, cloud):
    """The command, with the waits that `cloud` shortens in this process."""
    gpuflow.program = [sys.executable, "-P", Path(__file__).parent / "support/cloud/impatient.py"]
    return gpuflow


@pytest.fixture
def in_process(prefect_url, monkeypatch):
    """For calling the flow directly, which lets a test shorten its waits."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    monkeypatch.setattr("gpuflow.tasks.stage._BACKOFF_SECONDS", [0.01])
    monkeypatch.setattr("gpuflow.infra.remote.ssh._REBOOT_POLL_SECONDS", 0.2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with temporary_settings({PREFECT_API_URL: prefect_url}):
        yield


@pytest.fixture
def on_hosts(network, in_process, tmp_path):
    """Runs a shell command as a job on all test hosts, with a Python that has no torch."""
    from gpuflow.core.job.schema import job_from
    from gpuflow.flows import train

    (tmp_path / "code").mkdir()

    def run(command="true", overrides=None, keep=None, warm=None, **target):
        document = {
            "name": "test",
            "target": network.target(**target),
            "train": {"command": command, "workdir": str(tmp_path / "code")},
            "environment": {"python": "/usr/bin/python3"},
        }
        return train(job_from(document, overrides), keep=keep, warm=warm)

    return run


@pytest.fixture
def said():
    """All that the stages say, one entry per update."""
    from gpuflow.core.progress import listening

    class Lines(list):
        def __call__(self, update):
            self.append(getattr(update, "text", ""))

        def has(self, text):
            return any(text in line for line in self)

    with listening(lines := Lines()):
        yield lines
