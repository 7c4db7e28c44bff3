import io
import os
import subprocess
import zipfile

import pytest

from gpuflow.core import BadInput
from gpuflow.data.requirements import pack_requirements
from gpuflow.data.workdir import pack_workdir


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(archive):
    return {name for name in zipfile.ZipFile(io.BytesIO(archive)).namelist() if name[0] != "."}


def test_what_git_ignores_stays_behind(tmp_path):
    ignores = {
        ".git/HEAD": "",
        ".gitignore": "*.log\n/top",
        "p/.gitignore": "out/\n!keep.log\ngen.py",
    }
    files = ("a.py", "a.log", "keep.log", "top", "out/x", "gen.py", "sub/b.tmp", "sub/b.py", "d/x")
    write(tmp_path, ignores | {f"p/{name}": "" for name in files})
    write(tmp_path / "p", {"sub/.gpuflowignore": "*.tmp", "env/pyvenv.cfg": "", "sub/.env": ""})
    (tmp_path / "p" / "sub" / "loop").symlink_to(tmp_path / "p")
    archive = pack_workdir(tmp_path / "p", [tmp_path / "p" / "gen.py"], [tmp_path / "p" / "d"])
    assert names(archive) == {"a.py", "keep.log", "top", "gen.py", "sub/b.py", "sub/.gpuflowignore"}


def test_a_workdir_over_the_limit_names_its_largest_entries(tmp_path):
    write(tmp_path, {"train.py": "", "weights/big.bin": ""})
    with (tmp_path / "weights" / "big.bin").open("w") as file:
        file.truncate(150_000_000)
    with pytest.raises(BadInput, match=r"100 MB.*weights \(150 MB\)"):
        pack_workdir(tmp_path, [], [])


def test_requirements_bring_what_they_refer_to_and_no_more(tmp_path):
    listing = "torch\n-r ../base.txt\n-e ./lib[gpu]  # ours\ngit+https://localhost/x.git\n"
    others = {
        "p/lib/setup.py": "",
        "p/train.py": "1",
        "base.txt": "--find-links wheels",
        "wheels/w": "",
    }
    write(tmp_path, {"p/requirements.txt": listing, **others})
    archive = pack_requirements(tmp_path / "p" / "requirements.txt", [])
    assert names(archive) == {"p/requirements.txt", "base.txt", "p/lib/setup.py", "wheels/w"}
    write(tmp_path, {"p/train.py": "2", "p/requirements.txt": listing})
    assert pack_requirements(tmp_path / "p" / "requirements.txt", []) == archive
    (tmp_path / "base.txt").unlink()
    with pytest.raises(BadInput, match=r"base\.txt cannot be read"):
        pack_requirements(tmp_path / "p" / "requirements.txt", [])


def test_what_git_tracks_is_sent_and_what_its_other_lists_exclude_is_not(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    tracked = "vocab.txt", "build/keep é.py", "large.txt", ".env"
    others = "notes.txt", "build/other.py", "private.py", "a.swp", "new.py"
    lists = {"p/.gitignore": "*.txt\nbuild/", "p/w/.gpuflowignore": "large.txt"}
    write(tmp_path, {f"p/w/{name}": "" for name in (*tracked, *others)} | lists)
    for arguments in (["init", "-q", ".."], ["add", "-f", *tracked]):
        subprocess.run(["git", *arguments], cwd=tmp_path / "p/w", check=True)
    write(tmp_path, {"p/.git/info/exclude": "/w/private.py", "config/git/ignore": "*.swp"})
    archive = pack_workdir(tmp_path / "p/w", [], [])
    assert names(archive) == {"vocab.txt", "build/keep é.py", "new.py"}
    assert ".env" not in zipfile.ZipFile(io.BytesIO(archive)).namelist()


KEY = "-----BEGIN " + "PRIVATE KEY-----\\nMIIEvQIBADANBg"


def test_credentials_stay_behind_and_are_named_unless_the_user_asks(tmp_path, said):
    secret = [".env.local", ".envrc", ".netrc", "key.pem", "conf/prod.env", ".kube/config"]
    harmless = {".env.example": "", "ca.pem": "-----BEGIN CERTIFICATE-----", "secrets.py": ""}
    write(tmp_path, {"home/.aws/config": "", "home/.netrc": "", "home/notes": ""})
    write(folder := tmp_path / "p", dict.fromkeys(secret, "") | harmless | {"gcp.json": KEY})
    for name, target in {"a": ".aws/config", "b": ".netrc", "c": ".aws", "d": "notes"}.items():
        (folder / name).symlink_to(tmp_path / "home" / target)

    def sent():
        return set(zipfile.ZipFile(io.BytesIO(pack_workdir(folder, [], []))).namelist())

    assert sent() == {*harmless, "d"}
    assert said.has(".env.local, .envrc, .kube, .netrc, a, b, c, conf/prod.env, gcp.json, key.pem")
    write(folder, {".gpuflowignore": "!key.pem\n!.kube/config\n!conf\n!*"})
    assert sent() == {*harmless, "d", ".gpuflowignore", "key.pem", ".kube/config"}


def test_a_file_in_an_ignored_folder_can_be_asked_for(tmp_path):
    write(tmp_path, {".gitignore": "data/", ".gpuflowignore": "!data/train.bin"})
    write(tmp_path, {"data/train.bin": "", "data/raw.bin": ""})
    assert names(pack_workdir(tmp_path, [], [])) == {"data/train.bin"}


def test_credentials_are_no_part_of_a_scripts_data(shard, tmp_path, said):
    write(tmp_path / "d", dict.fromkeys([".env", "key.pem", "samples/1.key", "rows.txt"], "x"))
    assert shard(tmp_path / "d", {"command": "true"}).dataset.samples("train") == 2
    assert said.has("may hold credentials: .env, key.pem")
