"""A real Kubernetes of one node, with pod networking and DNS. Its user has only the docs' Role."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import trustme

from support import hosts
from support.command import ROOT
from support.containers import registry
from support.waiting import wait_for

PLUGINS = Path("/usr/lib/cni")
LOGIN = b"ann:planted-password"
CONTAINERD = """
version = 2
root = "{folder}/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{registry}/public"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {{ bin_dir = "{plugins}", conf_dir = "{folder}/cni" }}
registry.mirrors."{registry}".endpoint = ["http://{registry}"]
"""
COREDNS = ". {\n kubernetes cluster.local 18.198.in-addr.arpa {\n kubeconfig admin lab\n }\n}\n"
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failCgroupV1": False,
    "failSwapOn": False,
    "makeIPTablesUtilChains": False,
    "hairpinMode": "none",
    "oomScoreAdj": 0,
    "clusterDomain": "cluster.local",
    "resolvConf": "",
    "evictionHard": {"nodefs.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "syncFrequency": "3s",
}


def why_unavailable(tools):
    found = (tools / "kubernetes/installed").exists(), shutil.which("containerd"), PLUGINS.exists()
    remedy = "needs Kubernetes, containerd and the CNI plugins, which `make test` installs"
    return hosts.why_unavailable() or (not all(found) and remedy)


@contextmanager
def running_cluster(tools, archive):
    with hosts.Network() as network, registry(archive, LOGIN, network.address) as address:
        (cluster,) = network.add(
            kind=Kubernetes, programs=tools / "kubernetes/bin", registry=address
        )
        yield cluster


class Kubernetes(hosts.Host):
    """Its namespace `ml` has the claim `data`, which is the folder `claim` here."""

    def wipe(self):
        folder, network, self.registry = self._folder, self._network, self._options["registry"]
        self.network, self.claim, self._authority = network, folder / "claim", trustme.CA()
        for name in ("cni", "claim"):
            (folder / name).mkdir()
        certificate = self._authority.issue_cert(self.address)
        certificate.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        certificate.private_key_pem.write_to_path(folder / "signing.pem")
        self._authority.cert_pem.write_to_path(folder / "authority.pem")
        self._token = os.urandom(16).hex()
        addresses = {"subnet": f"{network.prefix}.0/24", "rangeStart": f"{network.prefix}.100"}
        bridge = {"type": "bridge", "bridge": "pods", "ipam": {"type": "host-local", **addresses}}
        files = {
            "tokens.csv": f"{self._token},admin,admin,system:masters\n",
            "containerd.toml": CONTAINERD.format(
                folder=folder, registry=self.registry, plugins=PLUGINS
            ),
            "cni/pods.conflist": json.dumps(
                {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}
            ),
            "kubelet.json": json.dumps(KUBELET | {"clusterDNS": [self.address]}),
            "Corefile": COREDNS,
        }
        for name, text in files.items():
            (folder / name).write_text(text)
        self.kubeconfig_for("admin", self._token)

    def kubeconfig_for(self, name, token, server=None):
        authority = str(self._folder / "authority.pem")
        cluster = {
            "server": server or f"https://{self.address}:6443",
            "certificate-authority": authority,
        }
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
            "contexts": [
                {"name": "lab", "context": {"cluster": "lab", "user": name, "namespace": "ml"}}
            ],
        }
        (path := self._folder / name).write_text(json.dumps(document))
        return str(path)

    def start(self):
        argv = ["nsenter", f"--net=/run/netns/{self._namespace}"]
        argv += ["unshare", "--mount", "--pid", "--uts", "--fork", "--kill-child"]
        argv += ["sh", hosts.SCRIPTS / "kubernetes.sh", self._folder, self.address]
        path = f"{self._options['programs']}:/usr/sbin:/usr/bin:/sbin:/bin"
        with (self._folder / "console").open("w") as console:
            self._boot = subprocess.Popen(argv, env={"PATH": path}, stdout=console, stderr=console)
        wait_for(self._is_ready, 180)
        self.kubectl("create", "namespace", "ml")
        (role,) = re.findall(
            r"(?s)```yaml\n(kind: Role.*?)```", (ROOT / "docs/kubernetes.md").read_text()
        )
        self.kubectl("create", "-f-", input=role)
        self.kubectl("create", "serviceaccount", "ann")
        self.kubectl("create", "rolebinding", "ann", "--role=gpuflow", "--serviceaccount=ml:ann")
        self.kubeconfig = self.kubeconfig_for(
            "ann", self.kubectl("create", "token", "ann", "--duration=9h").strip()
        )
        both = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        volume = both | {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(self.claim)}}
        self.create("PersistentVolume", "data", spec=volume)
        self.create(
            "PersistentVolumeClaim",
            "data",
            spec=both | {"resources": {"requests": {"storage": "1Gi"}}},
        )

    def stop(self):
        if self._boot and self._boot.poll() is None:
            # So that their cgroups, which are this machine's, are removed.
            with suppress(AssertionError):
                self.kubectl("delete", "jobs,pods", "--all", "--grace-period=1", "--timeout=20s")
            for first in psutil.Process(self._boot.pid).children():
                first.kill()
            self._boot.wait()

    def kubectl(self, *arguments, input=None):
        argv = [self._options["programs"] / "kubectl", f"--kubeconfig={self._folder}/admin"]
        argv += [f"--cache-dir={self._folder}/cache", *arguments]
        done = subprocess.run(argv, input=input, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, kind, name, version="v1", **rest):
        made = {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **rest}
        self.kubectl("create", "-f-", input=json.dumps(made))

    def sections(self, store, python="python3", **fields):
        """Of a job. Its pods see the tests' own Python, as no image with torch can be pulled."""
        folders = dict(enumerate({sys.prefix, sys.base_prefix} - {"/usr"}))
        mounts = [
            {"name": f"own{at}", "mountPath": path, "readOnly": True}
            for at, path in folders.items()
        ]
        volumes = [{"name": f"own{at}", "hostPath": {"path": path}} for at, path in folders.items()]
        pod = {
            "spec": {"containers": [{"name": "main", "volumeMounts": mounts}], "volumes": volumes}
        }
        target = {"kind": "kubernetes", "kubeconfig": self.kubeconfig, "pod": pod}
        if "://" not in store:
            store, target = str(self.claim / store), target | {"claim": "data", "claim_path": store}
        environment = {"image": f"{self.registry}/public", "python": python}
        return {"target": target | fields, "store": store, "environment": environment}

    def names(self, kinds="jobs,pods,services,secrets"):
        return self.kubectl("get", kinds, "-oname").split()

    def submitted(self):
        """The Jobs that have had pods."""
        form = "-ojsonpath={.items[*].involvedObject.name}"
        named = self.kubectl("get", "events", "--field-selector=involvedObject.kind=Job", form)
        return {name for name in named.split() if name.startswith("gpuflow-")}

    def require_empty(self):
        """What one test leaves must not fail the next."""
        if left := self.left():
            self.kubectl("delete", "--ignore-not-found", "--grace-period=1", *left)
        assert left == []

    def left(self):
        return [name for name in self.names() if "/gpuflow-" in name]

    def _is_ready(self):
        assert self._boot.poll() is None, (self._folder / "console").read_text()
        with suppress(AssertionError):
            return "\tnode Ready" in "\t" + " ".join(
                self.kubectl("get", "nodes", "--no-headers").split()[:2]
            )
