"""Explains a program's failure by a file that was never sent, or by how it was started."""

from __future__ import annotations

import io
import os
import re
import zipfile
from pathlib import Path

from gpuflow.core.job.schema import Job
from gpuflow.data.workdir import why_left_out
from gpuflow.training.formats.inputs import variable_of

_MISSING = re.compile(
    r"No such file|not found|NotFound|does not exist|cannot open|can't open|Unable to find|"
    r"No module named",
    re.IGNORECASE,
)
_PATH = re.compile(r"""'([^'\n]+)'|"([^"\n]+)"|([\w./-]+)""")


def explain_missing_file(job: Job, code: bytes, error: str) -> str | None:
    """Return a sentence on the file that the error misses, if that is here and was not sent."""
    folder, sent = Path(job.train.workdir or ""), zipfile.ZipFile(io.BytesIO(code)).namelist()
    for line in filter(_MISSING.search, reversed(error.splitlines())):
        for word in ("".join(groups) for groups in _PATH.findall(line)):
            # On a node the working folder is called `code`.
            name = os.path.normpath(word.partition("/code/")[2] or word)
            names = [name.replace(".", "/") + end for end in (".py", "")] * ("No module" in line)
            for each in names or [name]:
                is_sent = any(f"{member}/".startswith(f"{each}/") for member in sent)
                is_inside = not each.startswith(("/", "..")) and each != "."
                if is_inside and not is_sent and os.path.exists(folder / each):  # noqa: PTH110
                    return f"{each} was not sent to the nodes, as {_reason(job, folder, each)}."
    return None


def explain_relative_import(job: Job, error: str) -> str | None:
    """Return how to start a script that has failed because it is a part of a package."""
    if not job.train.script or "relative import with no known parent package" not in error:
        return None
    workdir = Path(job.train.workdir or "")
    parts = Path(job.train.script).relative_to(workdir).with_suffix("").parts
    parts = parts[1:] if parts[0] == "src" and len(parts) > 2 else parts
    if len(parts) == 1:
        settings = f"train.module: {workdir.name}.{parts[0]} and train.workdir: {workdir.parent}"
    else:
        settings = f"train.module: {'.'.join(parts)}"
    return f"The script is a part of a package. In place of train.script, give {settings}."


def _reason(job: Job, folder: Path, name: str) -> str:
    if job.data.source and (folder / name).is_relative_to(job.data.source):
        return "it is part of data.source. Read it from $GPUFLOW_DATA_DIR"
    for key, each in job.inputs.items():
        if (folder / name).is_relative_to(each.source):
            return f"it is part of inputs.{key}. Read it from ${variable_of(key)}"
    return why_left_out(folder, folder / name)
