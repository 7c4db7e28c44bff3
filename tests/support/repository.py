"""A small repository as people have them: a package with a C extension, and three inputs."""

import io
import os
import tarfile
import uuid

from support.nodes import write_files

_EXTENSION = """
#include <Python.h>
static PyObject *answer(PyObject *self, PyObject *none) { return PyLong_FromLong(42); }
static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS, ""}, {0}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "", -1, methods};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
_SETUP = """
from setuptools import Extension, setup
setup(name="pkg", packages=["pkg"], ext_modules=[Extension("pkg.fast", ["fast.c"])])
"""
_TRAIN = """
import os, sys
from pathlib import Path
from . import fast
corpus, photos, base = map(Path, sys.argv[1:])
assert not [name for name in os.environ if "ACCESS" in name and "GPUFLOW" in name]
words = sum(len(each.read_text().split()) for each in corpus.rglob("*.txt"))
print(f"words {words}, photos {len(list(photos.rglob('*.jpg')))}, answer {fast.answer()}")
Path(os.environ["GPUFLOW_OUTPUT_DIR"], "model.bin").write_bytes((base / "model.bin").read_bytes())
"""
# On two nodes, each of which has half of the photos.
SCORES = {"words": 5, "photos": 3, "answer": 42}


def write_repository(folder, endpoint, hub):
    """Return the job's sections. The corpus goes into a new bucket at that endpoint."""
    import boto3

    code = {"fast.c": _EXTENSION, "setup.py": _SETUP, "pkg/__init__.py": "", "pkg/train.py": _TRAIN}
    write_files(folder / "repo", code)
    s3, bucket = boto3.client("s3", endpoint_url=endpoint), f"test-{uuid.uuid4().hex[:12]}"
    s3.create_bucket(Bucket=bucket)
    for name, text in {"a.txt": "one two", "more/b.txt": "three four five"}.items():
        s3.put_object(Bucket=bucket, Key=f"corpus/{name}", Body=text)
    with tarfile.open(folder / "photos.tar", "w") as archive:
        for number in range(6):
            (member := tarfile.TarInfo(f"cats/{number}.jpg")).size = 100
            archive.addfile(member, io.BytesIO(os.urandom(100)))
    hub.publish("org/base", write_files(folder / "base", {"model.bin": "weights"}))
    inputs = {
        "corpus": f"s3+{endpoint}/{bucket}/corpus/",
        "photos": {"source": str(folder / "photos.tar"), "unpack": True, "each_node": "share"},
        "base": "hf://org/base",
    }
    train = {
        "module": "pkg.train",
        "workdir": str(folder / "repo"),
        "args": [f"$GPUFLOW_INPUT_{name.upper()}" for name in inputs],
        "metrics": {name: rf"{name} (\d+)" for name in SCORES},
    }
    return {"inputs": inputs, "train": train}
