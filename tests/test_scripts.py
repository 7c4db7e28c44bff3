import shutil
import subprocess

import pytest

from support.command import ROOT


def test_shell_scripts_pass_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    scripts = [
        each for top in ("infra", "training", "tests") for each in (ROOT / top).rglob("*.sh")
    ]
    result = subprocess.run(["shellcheck", ROOT / ".ci/run", *scripts], capture_output=True)
    assert (result.stdout.decode(), result.returncode) == ("", 0)
