"""Asks git which files of a folder it tracks or ignores, beyond the .gitignore files."""

from __future__ import annotations

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from gpuflow.core.progress import note


@dataclass(frozen=True)
class Repository:
    # The files that it tracks in the folder, and the folders that those are in.
    tracked: set[Path] = field(default_factory=set)
    # The user's list of what to ignore, and then the repository's own.
    excludes: list[Path] = field(default_factory=list)


def repository_of(folder: Path) -> Repository:
    def ask(*arguments: str) -> str:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=True)
        return os.fsdecode(done.stdout)

    usual = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore").expanduser()
    try:
        names = filter(None, ask("ls-files", "-z", "--recurse-submodules").split("\0"))
        lists = [
            ask("config", "--path", f"--default={usual}", "core.excludesFile"),
            ask("rev-parse", "--git-path", "info/exclude"),
        ]
    except (OSError, subprocess.CalledProcessError) as error:
        why = os.fsdecode(getattr(error, "stderr", b"")).partition("\n")[0] or error
        note(f"git cannot say what it tracks in {folder}, so only .gitignore counts: {why}")
        return Repository()
    tracked = {folder / part for name in map(Path, names) for part in (name, *name.parents)}
    return Repository(tracked, [folder / each.rstrip("\n") for each in lists])
