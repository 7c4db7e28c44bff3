"""Explains a program's failure by a file that was never sent to the nodes."""

from __future__ import annotations

import io
import os
import re
import zipfile
from pathlib import Path

from gpuflow.core.job.schema import Job
from gpuflow.data.workdir import why_left_out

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


def _reason(job: Job, folder: Path, name: str) -> str:
    if job.data.source and (folder / name).is_relative_to(job.data.source):
        return "it is part of data.source. Read it from $GPUFLOW_DATA_DIR"
    return why_left_out(folder, folder / name)
