"""What the tests of fine-tuning do to a run and to its model."""

import re
import subprocess
import sys

from support.command import ROOT

TICKET = r"team: \w+\norder: \d+\npriority: (high|low)"


def kill_a_rank(gpuflow, run):
    """Kill the last rank, once a checkpoint is stored."""
    run.until_said("Stored the checkpoint")
    trainers = [each for each in gpuflow.processes() if "train" in each.cmdline()]
    ranks = [each for each in trainers if each.parent() in trainers]
    ranks[-1].kill()


def documented_answer(gpuflow, folder):
    """Run the manual's plain transformers code on a folder. Return its prompt and its answer."""
    page = (ROOT / "docs/language-models.md").read_text()
    (code,) = re.findall(r"```python\n(from transformers.*?)```", page, re.DOTALL)
    code = "import sys; sys.modules['peft'] = None\n" + code.replace('"merged"', repr(folder))
    said = subprocess.check_output([sys.executable, "-c", code], cwd=gpuflow.cwd, text=True)
    return re.search(r'"content": "(.*?)"', code)[1], said.strip()
