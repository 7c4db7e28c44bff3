"""Data past a limit is refused, by a process that has little memory and time."""

import gzip
import io
import json
import os
import resource
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.slow

SHARD = """
import json, sys
from gpuflow.core import BadInput, Job
from gpuflow.core.store import open_store
from gpuflow.data.sharding import shard_dataset
for source in json.loads(sys.argv[1]):
    try:
        print(shard_dataset(Job(name="x", data={"source": source}), open_store(None)).classes)
    except BadInput as error:
        print(repr(str(error)))
"""


def endless(start, repeated, megabytes=2000):
    """Small, as a gzip file may be made of many."""
    return gzip.compress(start) + gzip.compress(repeated * (1_000_000 // len(repeated))) * megabytes


def claiming(name, size, count=1):
    """A zip file whose members claim that size."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for number in range(count):
            archive.writestr(f"{number}{name}", b"x")
            archive.filelist[-1].file_size = size
    return file.getvalue()


def png_of(side):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    content = file.getvalue()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def npz_of(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


def table(row, count):
    return ("x,label\n" + "".join(row.format(n=n, m=n % 2000) for n in range(count))).encode()


def cases():
    idx = struct.pack(">HBB3I", 0, 8, 3, 2, 100_000, 100_000)
    labels = struct.pack(">HBBI", 0, 8, 1, 2) + b"\0\1"
    return [
        ({"t.csv.gz": endless(b"", b"x")}, "over 10,000,000 characters"),
        ({"t.csv.gz": endless(b"x,label\n" + b"1,a\n" * 200, b"x")}, "over 10,000,000 characters"),
        ({"t.csv.gz": endless(b'x,label\n1,"a\n', b"2,b\n")}, "field limit (131072)"),
        ({"t.csv.gz": endless(b"", b"x," * 400_000 + b"\n")}, "over 100,000 columns"),
        ({"t.csv": b"a note\n" * 100 + table("{n},a\n", 50)}, "has no column label"),
        ({"t.csv": table("c{m},a\n", 5000)}, "over 1000 categories"),
        ({"t.csv": table("{n},c{n}\n", 30_001)}, "over 30,000 labels"),
        ({"a.npz": npz_of(x=np.zeros(30_001), y=np.arange(30_001))}, "over 30,000 labels"),
        ({"t.xlsx": claiming(".xml", 2_000_000_000)}, "unpacks to over 1 GB"),
        ({"a.zip": claiming(".png", 2**50, 100)}, "unpacking it takes"),
        ({"a/1.png": png_of(14_000), "b/1.png": png_of(1)}, "limit of 178956970 pixels"),
        ({"images-idx3-ubyte": idx, "labels-idx1-ubyte": labels}, "over 1 GB"),
    ]


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


def shard_all(folder, files_of_each):
    sources = []
    for number, files in enumerate(files_of_each):
        for name, content in files.items():
            (path := folder / str(number) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        sources.append(str(path if len(files) == 1 else folder / str(number)))
    argv = [sys.executable, "-c", SHARD, json.dumps(sources)]
    # Arrow's own allocator reserves a gigabyte that it does not use.
    env = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"}
    return subprocess.check_output(argv, env=env, preexec_fn=capped, text=True).splitlines()


def test_each_limit_is_named(tmp_path):
    files, limits = zip(*cases(), strict=True)
    said = shard_all(tmp_path, files)
    assert [line for line, limit in zip(said, limits, strict=True) if limit not in line] == []


@pytest.mark.long
def test_a_table_as_wide_as_a_genome_is_within_them(tmp_path):
    rows = np.random.default_rng(0).normal(size=(100, 20_000))
    header = ",".join([*(f"gene{n}" for n in range(20_000)), "label"])
    labelled = np.column_stack([rows, np.arange(100) % 2])
    np.savetxt(file := io.BytesIO(), labelled, "%.4g", ",", header=header, comments="")
    assert shard_all(tmp_path, [{"t.csv": file.getvalue()}]) == ["['0', '1']"]
