"""Inputs, from their pinning to a node's folder."""

import http.server
import io
import os
import shutil
import tarfile
import threading
import zipfile
from contextlib import contextmanager

import pytest

from gpuflow.core import BadInput
from gpuflow.training.runner import downloads
from gpuflow.training.runner.diagnosis import Failure
from support.hub import TOKEN, hub_server
from support.nodes import Node, contents, pinned_run, write_files
from support.servers import web_server

FILES = {"a.txt": "one", "deep/ü b#1+%.txt": "two", "deep/er/empty": ""}


def write_tar(path, members, mode="w"):
    """A member is a text, or a function that makes a link or a device of it."""
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            member, data = tarfile.TarInfo(name), b"" if callable(content) else content.encode()
            member.size = len(data)
            if callable(content):
                content(member)
            archive.addfile(member, io.BytesIO(data))
    return path


def link_to(target, kind=tarfile.SYMTYPE):
    def change(member):
        member.type, member.linkname = kind, str(target)

    return change


def fill(bucket, files):
    import s3fs

    s3fs.S3FileSystem().pipe({f"{bucket}/{name}": text.encode() for name, text in files.items()})


@pytest.fixture(params=["path", pytest.param("bucket", marks=pytest.mark.slow)])
def source(request, tmp_path):
    """A folder's address, and a function that writes files there."""
    if request.param == "path":
        return tmp_path / "source", lambda files: write_files(tmp_path / "source", files)
    bucket = request.getfixturevalue("bucket")
    fill(bucket, {"corpus-beside": "no", "other/file": "no"})
    return f"{bucket}/corpus/", lambda files: fill(f"{bucket}/corpus", files)


def test_a_node_fetches_only_what_is_new_or_what_a_program_has_changed(store, source, tmp_path):
    location, write = source
    write(FILES)
    first = Node(run := pinned_run(store, a=location), tmp_path / "host")
    assert contents(first.fetch()) == FILES and "3 fetched" in first.said
    (first.path("a") / "a.txt").write_text("ONE")
    shutil.rmtree(first.path("a"))

    again = Node(run, tmp_path / "host")
    assert contents(again.fetch()) == FILES and "1 fetched" in again.said
    unchanged = Node(same := pinned_run(store, a=location), tmp_path / "host")
    assert contents(unchanged.fetch()) == FILES and "none fetched" in unchanged.said
    write({"new": "three"})
    grown = Node(later := pinned_run(store, a=location), tmp_path / "host")
    assert contents(grown.fetch()) == FILES | {"new": "three"} and "1 fetched" in grown.said
    versions = [each.record.inputs[0].version for each in (run, same, later)]
    assert versions[0] == versions[1] != versions[2]


def test_shares_are_equal_and_hold_each_file_once(store, source, tmp_path):
    location, write = source
    write(files := {f"{kind}/{number}": f"{kind}{number}" for kind in "ab" for number in range(10)})
    run = pinned_run(store, a={"source": location, "each_node": "share"})
    shares = [contents(Node(run, tmp_path / f"host{at}", at, 3).fetch()) for at in range(3)]
    assert [len(each) for each in shares] == [7, 7, 6]
    assert shares[0] | shares[1] | shares[2] == files


def test_one_file_is_named_by_its_variable_and_include_chooses_files(store, source, tmp_path):
    location, write = source
    write(FILES)
    one = f"{str(location).rstrip('/')}/a.txt"
    node = Node(pinned_run(store, a=one, b={"source": location, "include": "deep/er"}), tmp_path)
    assert (node.fetch().name, node.path("a").read_text()) == ("a.txt", "one")
    assert contents(node.path("b")) == {"deep/er/empty": ""}
    with pytest.raises(BadInput, match=r"inputs\.a\.include matches none"):
        pinned_run(store, a={"source": location, "include": "*.csv"})
    with pytest.raises(BadInput, match=r"inputs\.a: .*typo does not exist"):
        pinned_run(store, a=f"{one}typo")
    with pytest.raises(BadInput, match=r"inputs\.a\.unpack: .* no zip or tar"):
        pinned_run(store, a={"source": location, "unpack": True})


@pytest.mark.slow
def test_a_resume_gets_the_same_bytes_or_says_that_it_cannot(store, bucket, tmp_path):
    fill(bucket, FILES)
    Node(run := pinned_run(store, a=bucket), tmp_path / "warm").fetch()
    fill(bucket, {"a.txt": "ONE", "added": "later"})
    assert contents(Node(run, tmp_path / "warm").fetch()) == FILES
    with pytest.raises(Failure, match=r"inputs\.a: a\.txt has changed in s3://") as refusal:
        Node(run, tmp_path / "new").fetch()
    assert refusal.value.cause == "permanent"


@pytest.mark.slow
def test_several_processes_share_many_files_and_pass_on_a_failure(
    store, bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(downloads, "_REQUESTS_PER_PROCESS", 2)
    monkeypatch.setattr(downloads, "usable_cores", lambda: 3)
    fill(bucket, files := {str(number): "x" * number for number in range(12)})
    run = pinned_run(store, a=bucket)
    assert contents(Node(run, tmp_path / "one").fetch()) == files
    fill(bucket, {"7": "changed"})
    with pytest.raises(Failure, match="7 has changed"):
        Node(run, tmp_path / "other").fetch()


@contextmanager
def ranged_server(content, refused):
    """Yield a file's URL, by way of a redirect, and the starts of the ranges that were sent."""
    sent = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            first, last = map(int, self.headers["range"].removeprefix("bytes=").split("-"))
            status = 302 if self.path != "/real" else 403 if first in refused else 206
            part = content[first : last + 1] if status == 206 else b""
            sent.extend([first] if part else [])
            self.send_response(status)
            about = {"content-range": f"bytes {first}-{last}/{len(content)}", "etag": '"a"'}
            for name, value in (about | {"content-length": len(part), "location": "/real"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(part)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/large.bin?key=planted", sent
        server.shutdown()


def test_a_large_file_comes_in_parts_and_goes_on_where_it_was_cut(store, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "PART_BYTES", 1000)
    monkeypatch.setattr(downloads, "_THREADS", 1)
    with ranged_server(content := os.urandom(4500), refused := {3000}) as (url, sent):
        run = pinned_run(store, a=url)
        with pytest.raises(Failure, match=r"refuses large\.bin: 403") as refusal:
            Node(run, tmp_path).fetch()
        refused.clear()
        sent.clear()
        assert Node(run, tmp_path).fetch().read_bytes() == content
    assert sent == [3000, 4000] and "planted" not in str(refusal.value)


def test_a_web_file_is_pinned_by_its_date_and_a_page_or_a_typo_is_refused(store, tmp_path):
    folder = write_files(tmp_path / "site", {"rows.csv": "1,2", "list/a": ""})
    with web_server(folder) as url:
        run = pinned_run(store, a=f"{url}/rows.csv")
        assert Node(run, tmp_path / "one").fetch().read_text() == "1,2"
        os.utime(folder / "rows.csv", (1e9, 1e9))
        with pytest.raises(Failure, match="has changed"):
            Node(run, tmp_path / "other").fetch()
        for name, problem in {"rowz.csv": "answers 404", "list": "is a web page"}.items():
            with pytest.raises(BadInput, match=problem):
                pinned_run(store, a=f"{url}/{name}")


def test_a_hub_repository_stays_at_its_commit_and_a_gated_one_takes_the_token(
    store, tmp_path, monkeypatch
):
    from huggingface_hub import constants

    with hub_server() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        commit = hub.publish("org/net", write_files(tmp_path / "net", FILES))
        run = pinned_run(store, a="hf://org/net", b="hf:org/net/deep")
        hub.publish("org/net", write_files(tmp_path / "net", {"a.txt": "newer"}))
        assert hub.downloads == []
        assert contents((node := Node(run, tmp_path / "host")).fetch()) == FILES
        assert contents(node.path("b")) == {"ü b#1+%.txt": "two", "er/empty": ""}
        older = pinned_run(store, a=f"hf://org/net@{commit}/a.txt")
        assert Node(older, tmp_path / "host").fetch().read_text() == "one"

        hub.publish("org/gated", tmp_path / "net", gated=True)
        wrong = {"gated": "is gated", "typo": "the Hub has no", "net@v9": "no such revision"}
        for name, problem in (wrong | {"net/absent": "has no absent"}).items():
            with pytest.raises(BadInput, match=problem):
                pinned_run(store, a=f"hf://org/{name}")
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert (Node(pinned_run(store, a="hf://org/gated"), tmp_path).fetch() / "a.txt").exists()


@pytest.mark.parametrize("name", ["all.tar", "all.tar.gz", "all.zip"])
def test_an_archive_is_unpacked_once_whole_or_shared_out(store, tmp_path, name):
    if name.endswith("zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for member, text in FILES.items():
                archive.writestr(member, text)
    else:
        write_tar(tmp_path / name, FILES, "w:gz" if name.endswith("gz") else "w")
    run = pinned_run(store, a=(given := {"source": tmp_path / name, "unpack": True}))
    assert contents(Node(run, tmp_path / "host").fetch()) == FILES
    again = Node(run, tmp_path / "host")
    assert contents(again.fetch()) == FILES and "none fetched" in again.said
    run = pinned_run(store, a=given | {"each_node": "share"})
    first, second = (contents(Node(run, tmp_path / "host", at, 2).fetch()) for at in range(2))
    assert (len(first), len(second), first | second) == (2, 1, FILES)


def test_no_name_link_or_device_in_an_archive_reaches_outside_its_folder(store, tmp_path):
    outside = write_files(tmp_path / "outside", {"kept": "as it was"})
    members = {
        "door": link_to(outside),
        "door/kept": "through a link",
        "hard": link_to(outside / "kept", tarfile.LNKTYPE),
        f"{outside}/absolute": "from the root",
        "device": link_to("", tarfile.CHRTYPE),
        "copy": link_to("door/kept"),
    }
    given = {"source": write_tar(tmp_path / "links.tar", members), "unpack": True}
    folder = Node(pinned_run(store, a=given), tmp_path / "host").fetch()
    assert contents(folder).keys() == {"door/kept", "copy", f"{outside}/absolute"[1:]}
    assert not any(each.is_symlink() for each in folder.rglob("*"))

    given["source"] = write_tar(tmp_path / "up.tar", {"a": "", "b/../../../../outside/kept": "up"})
    with pytest.raises(Failure, match=r"up\.tar cannot be unpacked.*leads out of its folder"):
        Node(pinned_run(store, a=given), tmp_path / "host").fetch()
    assert contents(outside) == {"kept": "as it was"}


def test_an_archive_that_is_cut_short_or_would_fill_the_disk_leaves_nothing(
    store, tmp_path, monkeypatch
):
    def statvfs(_):
        used = sum(each.stat().st_size for each in (tmp_path / "host").rglob("*") if each.is_file())
        free = (20_000_000 - used) // 1000
        lowest.append(free)
        return os.statvfs_result((1000, 1000, 20_000, free, free, 0, 0, 0, 0, 255))

    lowest, members = [], {str(number): "0" * 4_000_000 for number in range(10)}
    large = write_tar(tmp_path / "large.tar.gz", members, "w:gz")
    (cut := tmp_path / "cut.tar").write_bytes(write_tar(cut, FILES).read_bytes()[:1024])
    monkeypatch.setattr(os, "statvfs", statvfs)
    for archive, problem in {large: "it needs 0.004 GB more", cut: "truncated"}.items():
        with pytest.raises(Failure, match=problem):
            Node(
                pinned_run(store, a={"source": archive, "unpack": True}), tmp_path / "host"
            ).fetch()
        assert list((tmp_path / "host").glob("cache/shards/*.input/files/*")) == []
    assert 1000 < min(lowest) < 5000
