"""Test hosts that really boot: a bare Debian under systemd-nspawn, with cloud-init and apt.

Only the GPU is pretended: a PCI entry, and small packages in place of NVIDIA's.
"""

import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from support.hosts import L4, Host, sh
from support.wheels import ON_THE_CPU

_REBOOT = 133
_CGROUPS = Path("/sys/fs/cgroup")
_DRIVER = "580.95.05"
# As the real one, it works only once the module that was installed has been booted with.
_NVIDIA_SMI = f"""#!/bin/sh
cmp -s /proc/sys/kernel/random/boot_id /var/installed-in && exit 9
case $* in
*uuid*) echo "0, GPU-$(uname -n), {_DRIVER}, NVIDIA Pretend" ;;
*utilization*) echo "87, 1000, 24000" ;;
*) echo {_DRIVER} ;;
esac
"""


class NvidiaDownloads:
    """Serves the package that adds NVIDIA's repository."""

    DOMAIN = "nvidia.com"

    def __init__(self, image, folder):
        self.repository, kernel = folder / "nvidia", os.uname().release
        self.repository.mkdir(parents=True)
        source = {"etc/apt/sources.list.d/cuda.list": "deb [trusted=yes] file:/mirror/nvidia ./\n"}
        self._keyring = _package(folder, "cuda-keyring", source)
        driver = {
            "usr/bin/nvidia-smi": _NVIDIA_SMI,
            f"usr/lib/x86_64-linux-gnu/libnvidia-ml.so.{_DRIVER}": "",
            f"usr/lib/modules/{kernel}/nvidia.ko": "",
            "DEBIAN/postinst": "#!/bin/sh\ncat /proc/sys/kernel/random/boot_id >/var/installed-in",
        }
        _package(self.repository, "nvidia-open", driver)
        _package(self.repository, "nvidia-driver-pinning-580", {})
        _index(self.repository, self.repository.glob("*.deb"))
        # The hosts run this machine's kernel, whose headers Debian does not have.
        (debian := folder / "debian").mkdir()
        headers = {f"usr/lib/modules/{kernel}/build/Makefile": ""}
        _package(debian, f"linux-headers-{kernel}", headers)
        for each in (image / "debs").glob("*.deb"):
            shutil.copy(each, debian / each.name.replace("%", ""))
        _index(debian, debian.glob("*.deb"))

    def answer(self, ledger, request):
        assert request.path.endswith("/debian12/x86_64/cuda-keyring_1.1-1_all.deb")
        return 200, self._keyring.read_bytes()


def _package(folder, name, files):
    control = f"Package: {name}\nVersion: 1\nArchitecture: all\nMaintainer: tests\nDescription: -\n"
    with tempfile.TemporaryDirectory() as tree:
        Path(tree).chmod(0o755)
        for path, content in (files | {"DEBIAN/control": control}).items():
            (file := Path(tree, path)).parent.mkdir(parents=True, exist_ok=True)
            file.write_text(content)
            file.chmod(0o755)
        sh("dpkg-deb", "--build", tree, folder / f"{name}.deb")
    return folder / f"{name}.deb"


def _index(folder, packages):
    entries = [
        f"{sh('dpkg-deb', '--field', each)}Filename: ./{each.name}\nSize: {each.stat().st_size}\n"
        f"SHA256: {hashlib.sha256(each.read_bytes()).hexdigest()}\n"
        for each in packages
    ]
    (folder / "Packages").write_text("\n".join(entries))


class BootingHost(Host):
    """Further options: `image`, from build_image.sh, and the `mirror` of NvidiaDownloads."""

    def wipe(self):
        for name in ("upper", "work", "root", "state/pci/gpu"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
            (self._folder / name).mkdir(parents=True)
        for name, value in {"vendor": "0x10de", "class": "0x030200", "device": L4}.items():
            (self.state / "pci/gpu" / name).write_text(value)
        given, proxy = self._options["faults"], self._options["proxy"]
        files = {
            "var/lib/cloud/seed/nocloud/user-data": given["boot-script"],
            "var/lib/cloud/seed/nocloud/meta-data": f"instance-id: {self.name}",
            # With no other source, it asks no metadata address.
            "etc/cloud/cloud.cfg.d/99-test.cfg": "datasource_list: [NoCloud]\n"
            "network: {config: disabled}\napt_preserve_sources_list: true\n"
            # The image has no locales, and after that module's failure the boot script may not run.
            "locale: false\n",
            "etc/apt/sources.list": "deb [trusted=yes] file:/mirror/debian ./\n",
            "etc/apt/apt.conf.d/test": f'Acquire::https {{ Proxy "{proxy}"; CaInfo "/etc/ca"; }}',
            "etc/ca": given["authority.pem"],
            "etc/resolv.conf": "nameserver 127.0.0.1\n",
            "etc/hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n",
            "etc/python3.11/sitecustomize.py": ON_THE_CPU,
        }
        for path, content in files.items():
            self.write(path, content)

    def _keep_booting(self):
        image, root = self._options["image"], self._folder / "root"
        layers = f"lowerdir={image}/root,upperdir={self.disk},workdir={self._folder}/work"
        # In one cgroup, the systemds of two hosts would take each other's services for their own.
        hybrid = _CGROUPS / "systemd"
        group = (hybrid if hybrid.is_dir() else _CGROUPS) / self._namespace
        start = 'echo $$ >"$1/cgroup.procs" && mount -t overlay -o "$2" overlay "$3" && shift 3'
        argv = [
            *("unshare", "--mount", "sh", "-c", f'{start} && exec "$@"', "sh", group, layers, root),
            *("systemd-nspawn", "--boot", "--register=no", "--keep-unit", "--resolv-conf=off"),
            f"--directory={root}",
            f"--machine={self._namespace}",
            f"--network-namespace-path=/run/netns/{self._namespace}",
            f"--bind-ro={self._options['mirror']}:/mirror",
            f"--bind-ro={image}/wheels:/wheels",
            f"--bind-ro={self.state}/pci:/sys/bus/pci/devices",
        ]
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        env["SYSTEMD_NSPAWN_UNIFIED_HIERARCHY"] = str(int(not hybrid.is_dir()))
        group.mkdir(exist_ok=True)
        code = _REBOOT
        while self._on and code == _REBOOT:
            with (self._folder / "console").open("a") as out, (self.state / "calls").open("a") as f:
                print("boot", file=f, flush=True)
                self._boot = subprocess.Popen(
                    argv, env=env, stdin=subprocess.DEVNULL, stdout=out, stderr=out
                )
                code = self._boot.wait()
        if self._on and not code:
            (self.state / "powered-off").touch()
        for folder, _, _ in os.walk(group, topdown=False):
            with suppress(OSError):
                Path(folder).rmdir()
