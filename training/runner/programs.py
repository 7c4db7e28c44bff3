"""Builds the command and the variables with which a node starts each kind of program."""

from __future__ import annotations

import json
import os
import posixpath
import re
import shutil
import subprocess
from dataclasses import dataclass

from ..formats.launch import Launch, UserProgram
from ..formats.model import LAST_CHECKPOINT
from ..formats.spec import CHAMPION, SPEC
from .curves import METRICS_FILE
from .diagnosis import Failure
from .machine import NodeInfo, can_compile, interface_with, link_cuda_runtime, usable_cores
from .ranks import FIRST_RANK, IGNORES_SIGTERM

# In a node's folder.
CODE, DATA, CHECKPOINT, OUTPUT, PRETRAINED = "code", "data", "checkpoint", "output", "pretrained"
# In an attempt's folder, and the variable that names it.
STOP_FILE, STOP_VARIABLE = "stop", "GPUFLOW_STOP_FILE"
_IGNORING_SIGTERM = ["/bin/sh", "-c", 'trap "" TERM; exec "$@"', "sh"]
_NAME_FAILED_COMMAND = """trap 'echo "It has stopped at: $BASH_COMMAND" >&2' ERR; """
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
# Nodes start torchrun at once, but a cold disk can take minutes to import torch.
_RENDEZVOUS_SECONDS = 600
_LIBRARIES = "LD_LIBRARY_PATH"
_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class Command:
    argv: list[str]
    cwd: str
    env: dict[str, str]
    # torchrun would pass a SIGTERM on, and kill its ranks soon after, so ignoring is not enough.
    blocks_sigterm: bool = False


class Programs:
    def __init__(self, launch: Launch, host: NodeInfo, port: int, node_ports: list[int]) -> None:
        """Prepare a node's commands. `port` is free on the first node, `node_ports` on each."""
        self._launch, self._host, self._port, self._node_ports = launch, host, port, node_ports
        self._share, self._attempt = launch.nodes[host.rank], host.attempt(launch.number)
        self._code = str(host.path(CODE))

    def main(self, restored_ranks: int, has_saves: bool = False, heeds: bool = False) -> Command:
        """Return the command that every node runs for this launch's purpose."""
        launch, env = self._launch, self._variables(self._host.addresses)
        if launch.purpose == "train" and launch.program:
            # Where a scheduler's notice is a SIGTERM to all, the program has to outlive that.
            is_shielded = heeds and IGNORES_SIGTERM in os.environ
            more_args = launch.resume_args if has_saves else []
            return self._users(launch.program, env, more_args, is_shielded)
        if launch.purpose == "check" and self._host.fabric:
            # NCCL says which network it uses only in its log.
            log = f"{self._attempt}/nccl-%p.log"
            env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": log}
        (self._attempt / SPEC).write_text(json.dumps(self._spec(restored_ranks)))
        cwd = self._code if os.path.isdir(self._code) else self._host.folder  # noqa: PTH112
        modules = list(launch.modules) if launch.trainer else []
        if launch.trainer and launch.trainer["settings"]["strategy"] == "fsdp":
            modules += ["torch.distributed.checkpoint", "torch.distributed.fsdp"]
        if "transformers" in modules:
            # The package itself imports nearly nothing until it is used.
            modules.append("transformers.modeling_utils")
            # All that the ranks need has been fetched.
            env |= {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
        argv = [*self._host.runner, launch.purpose, str(self._attempt), *modules]
        env |= {
            FIRST_RANK: str(launch.ranks(self._host.rank).start),
            "GROUP_RANK": str(self._host.rank),
            "LOCAL_WORLD_SIZE": str(self._share.processes),
            "WORLD_SIZE": str(launch.world_size),
            # A library that looks for GPUs as it is imported must not start CUDA before the fork.
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        return Command(argv, cwd, self._defaults() | env)

    def setup(self) -> Command:
        """Return the command for environment.setup. It sees nothing that differs between runs."""
        block = str(self._launch.setup)
        if bash := shutil.which("bash"):
            argv = [bash, "-e", "-o", "pipefail", "-c", _NAME_FAILED_COMMAND + block, "setup"]
        else:
            argv = [*_strict_shell(block), "-c", block, "setup"]
        return Command(argv, self._code, self._defaults() | self._host.input_paths)

    def evaluation(self, program: UserProgram, of_champion: bool = False) -> Command:
        # A script that joins a process group finds itself the only member.
        alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
        env = self._variables(self._host.addresses[:1]) | self._users_variables() | alone
        # It may share code with the training script, which appends to that.
        env["GPUFLOW_METRICS_FILE"] = os.devnull
        code = self._code
        if of_champion:
            # Nothing of the new model may be found, or the script might score that once more.
            code = str(self._attempt / CHAMPION / CODE)
            env["PYTHONPATH"] = env["PYTHONPATH"].replace(self._code, code)
            env["GPUFLOW_OUTPUT_DIR"] = str(self._host.path(CHAMPION))
            env["GPUFLOW_CHECKPOINT_DIR"] = str(self._host.path(CHAMPION) / LAST_CHECKPOINT)
        argv = [self._host.python, f"./{program.script}", *self._expanded(program.args, env)]
        return Command(argv, code, self._defaults() | env)

    def _users(
        self, program: UserProgram, env: dict[str, str], more_args: list[str], is_shielded: bool
    ) -> Command:
        env = env | self._users_variables() | self._tf_config()
        env[STOP_VARIABLE] = str(self._attempt / STOP_FILE)
        env["GPUFLOW_METRICS_FILE"] = str(self._attempt / METRICS_FILE)
        if self._launch.starts_from_champion:
            env["GPUFLOW_CHAMPION_DIR"] = str(self._host.path(CHAMPION))
        args = self._expanded([*program.args, *more_args], env)
        shield = _IGNORING_SIGTERM if is_shielded else []
        if program.script or program.module:
            first, *module = ["-m", program.module] if program.module else [f"./{program.script}"]
            argv = [self._host.python, first, *module, *args]
            if rehearsal := self._launch.rehearsal:
                argv = [*self._host.runner, "rehearse", first, str(rehearsal[0]), *module, *args]
            return self._under_torchrun(Command([*shield, *argv], self._code, env, is_shielded))
        if isinstance(program.command, str):
            line = f'{program.command.strip()} "$@"' if args else program.command
            argv = [*_strict_shell(line), "-c", line, "sh", *args]
        else:
            argv = [*self._expanded(program.command or [], env), *args]
        return Command([*shield, *argv], self._code, self._defaults() | env)

    def _spec(self, restored_ranks: int) -> dict[str, object]:
        launch, path = self._launch, self._host.path
        return {
            **(launch.trainer or {"compiles": launch.compiles}),
            "device": launch.device,
            "backend": launch.backend,
            "shard_dir": self._host.shard_dir,
            "code_dir": self._code,
            "output_dir": str(path(OUTPUT)),
            "pretrained": launch.keys.pretrained and str(path(PRETRAINED)),
            "champion_dir": str(path(CHAMPION)),
            "restored_ranks": restored_ranks,
            **self._host.base_models,
            **self._host.images,
        }

    def _under_torchrun(self, each_rank: Command) -> Command:
        host, attempt = self._host, str(self._attempt)
        argv = [
            *(*host.runner, "torchrun"),
            f"--nnodes={len(host.addresses)}",
            f"--node-rank={host.rank}",
            f"--nproc-per-node={self._share.processes}",
            f"--master-addr={host.addresses[0]}",
            f"--master-port={self._port}",
            f"--local-addr={host.addresses[host.rank]}",
            f"--rdzv-id={self._launch.run_id}",
            f"--rdzv-conf=timeout={_RENDEZVOUS_SECONDS}",
            f"--log-dir={host.folder}/torchrun",
            "--max-restarts=0",
            "--no-python",
            # Otherwise it would take the script's `--m` for one of its own options, cut short.
            "--",
            *(*host.runner, "rank", attempt, each_rank.cwd, *each_rank.argv),
        ]
        return Command(argv, attempt, self._defaults() | each_rank.env, each_rank.blocks_sigterm)

    def _defaults(self) -> dict[str, str]:
        """Return the default variables, which the job's own override."""
        host, address = self._host, self._host.addresses[self._host.rank]
        cores = host.cores or usable_cores() // host.addresses.count(address)
        own = filter(None, (posixpath.dirname(host.python), host.base_programs))
        env = {
            "PATH": os.pathsep.join([*own, os.environ.get("PATH", os.defpath)]),
            "PYTHONUNBUFFERED": "1",
            "CUDA_VISIBLE_DEVICES": ",".join(host.gpus),
            "OMP_NUM_THREADS": str(max(1, cores // self._share.processes)),
        }
        # Left to themselves, both would go by the host's name, which peers may not resolve.
        if interface := host.interface or interface_with(address):
            ours = {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
            # A site's module or a pod's patch knows the fast network better than our guess.
            env |= {k: v for k, v in ours.items() if host.interface or k not in os.environ}
        # Otherwise torch would send even some eager operators to Triton.
        if host.gpus and not can_compile():
            env["TORCH_DISABLE_NATIVE_JIT"] = "1"
        # torch's own place for what it has compiled is in /tmp, which a reboot empties.
        if host.tool_cache and _COMPILE_CACHE not in os.environ:
            env[_COMPILE_CACHE] = f"{host.tool_cache}/torchinductor"
        env |= host.fabric_env | self._launch.env
        if host.fabric == "EFA" and link_cuda_runtime(folder := self._attempt / "cuda"):
            theirs = env.get(_LIBRARIES, os.environ.get(_LIBRARIES))
            env[_LIBRARIES] = os.pathsep.join(filter(None, (theirs, str(folder))))
        return env

    def _variables(self, addresses: list[str]) -> dict[str, str]:
        return {
            "GPUFLOW_NODE_DIR": self._host.folder,
            "GPUFLOW_NODE_RANK": str(self._host.rank),
            "GPUFLOW_NUM_NODES": str(len(addresses)),
            "GPUFLOW_NODE_ADDRS": ",".join(addresses),
            "GPUFLOW_GPUS_PER_NODE": str(self._share.gpus),
            "MASTER_ADDR": addresses[0],
            "MASTER_PORT": str(self._port),
        }

    def _users_variables(self) -> dict[str, str]:
        path, own_path = self._host.path, self._launch.env.get("PYTHONPATH")
        search = [self._code, f"{self._code}/src", *([own_path] if own_path else [])]
        return {
            **self._host.input_paths,
            "GPUFLOW_DATA_DIR": self._share.data_dir or self._host.data_dir or str(path(DATA)),
            "GPUFLOW_CHECKPOINT_DIR": str(path(CHECKPOINT)),
            "GPUFLOW_OUTPUT_DIR": str(path(OUTPUT)),
            "PYTHONPATH": os.pathsep.join(search),
            **({"GPUFLOW_REHEARSAL": "1"} if self._launch.rehearsal else {}),
        }

    def _tf_config(self) -> dict[str, str]:
        """Return a TF_CONFIG with a worker for each node, unless the job or platform sets one."""
        addresses = (f"[{each}]" if ":" in each else each for each in self._host.addresses)
        workers = [f"{at}:{port}" for at, port in zip(addresses, self._node_ports, strict=True)]
        config = {
            "cluster": {"worker": workers},
            "task": {"type": "worker", "index": self._host.rank},
        }
        return {"TF_CONFIG": (os.environ | self._launch.env).get("TF_CONFIG", json.dumps(config))}

    def _expanded(self, args: list[str], variables: dict[str, str]) -> list[str]:
        """Expand variables in arguments.

        Secrets are left out, as anyone can read a command line.
        """
        known = self._launch.env | variables
        return [_VARIABLE.sub(lambda at: known.get(at[1] or at[2], at[0]), arg) for arg in args]


def _strict_shell(line: str) -> list[str]:
    """Return a shell that fails if any command in the line does, also one that feeds a pipe."""
    if not re.search(r"(?<!\|)\|(?!\|)", line):
        return ["/bin/sh", "-e"]
    strict = ["-e", "-o", "pipefail"]
    if not subprocess.run(["/bin/sh", *strict, "-c", ":"], capture_output=True).returncode:
        return ["/bin/sh", *strict]
    if bash := shutil.which("bash"):
        # With these, bash behaves as the usual sh does.
        return [bash, "--posix", "-O", "xpg_echo", *strict]
    raise Failure(
        "The job's shell line has a pipe, and this sh would not notice a failure before it. "
        "Install bash there, or move the pipe into a script of yours."
    )
