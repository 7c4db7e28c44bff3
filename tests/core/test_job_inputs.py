"""The fields for an existing repository, and the disk that its inputs need."""

import pytest

from gpuflow.core import BadInput
from gpuflow.core.job.schema import job_from
from gpuflow.core.job.shareable import shareable
from gpuflow.data.checks import check_code
from gpuflow.data.left_out import explain_relative_import
from gpuflow.infra.targets.disk import with_disks_for
from gpuflow.training.formats.inputs import PinnedInput
from support.nodes import write_files

AWS = {"kind": "aws", "machine": "g6.xlarge", "zones": "us-east-1a", "nodes": 4}


def job(folder=None, train=None, **sections):
    return job_from({"name": "a", "train": train or {"command": "a"}, **sections}, None, folder)


@pytest.mark.parametrize(
    ("sections", "problem"),
    [
        ({"inputs": {"my data": "a"}}, "letters, digits"),
        ({"inputs": {"a-b": "a", "A_B": "b"}}, r"both be in \$GPUFLOW_INPUT_A_B"),
        ({"inputs": {"a": "ftp://host/a"}}, "should be a path or an s3://"),
        ({"inputs": {"a": "https://ann:secret@host/a"}}, "no password"),
        ({"inputs": {"a": {"source": "a", "unpak": True}}}, "unpack"),
        ({"inputs": {"a": "a"}, "train": {"epochs": 1}}, "built-in trainer reads data.source"),
        ({"train": {"module": "pkg/train.py"}}, "such as pkg.train"),
        ({"train": {"module": "a", "script": "a.py"}}, "only one of"),
        ({"train": {"command": "a", "stop_signal": "SIGKILL"}}, "SIGTERM"),
        ({"train": {"command": "a", "metrics": {"loss": "loss .*"}}}, "one group"),
        ({"train": {"command": "a", "metrics": {"loss": "(("}}}, "no regular expression"),
    ],
)
def test_a_mistake_is_named(sections, problem):
    with pytest.raises(BadInput, match=problem):
        job(**sections)


def test_usual_spellings_are_read_and_a_model_folder_gets_no_address(tmp_path):
    inputs = {"a": "rows/", "b": "https://host/private/b.tar?key=planted"}
    train = {"module": "a", "stop_signal": "usr1"}
    made = job(tmp_path, train, inputs=inputs, environment={"setup": ["a", "b"]})
    assert (made.train.stop_signal, made.environment.setup) == ("SIGUSR1", "a\nb")
    assert (made.inputs["a"].source, made.train.workdir) == (f"{tmp_path}/rows", str(tmp_path))
    assert [each["source"] for each in shareable(made)["inputs"].values()] == ["rows", "b.tar"]


def test_a_module_is_looked_for_and_a_script_of_a_package_is_told_its_name(tmp_path):
    write_files(tmp_path, {"src/pkg/train.py": "", "tool/__main__.py": ""})
    for name in ("pkg.train", "tool", "json.tool"):
        check_code(job(tmp_path, {"module": name}))
    with pytest.raises(BadInput, match=r"has no pkg/trian\.py.*train"):
        check_code(job(tmp_path, {"module": "pkg.trian"}, environment={"python": "python3"}))
    script = job(tmp_path, {"script": "src/pkg/train.py"})
    error = "ImportError: attempted relative import with no known parent package"
    assert "give train.module: pkg.train." in explain_relative_import(script, error)
    assert explain_relative_import(script, "KeyError") is None


def disk_for(gigabytes, target=AWS, **fields):
    pinned = PinnedInput(
        "a", "bucket", "", "", "", fields.pop("files", 1000), gigabytes * 10**9, **fields
    )
    return with_disks_for(job(target=target), [pinned]).target.disk_gb


def test_the_disk_is_sized_from_what_each_node_holds():
    assert [disk_for(each) for each in (1, 40, 41, 500)] == [100, 100, 200, 600]
    assert disk_for(500, is_shared=True) == 200
    assert disk_for(500, AWS | {"min_nodes": 2}, is_shared=True) == 400
    packed = {"files": 1, "unpacks": True, "packed_size": 100 * 10**9}
    assert disk_for(100, **packed) == 300
    assert disk_for(100, **packed, compressed_size=100 * 10**9) == 500


def test_a_disk_that_the_job_names_is_kept_or_refused():
    assert disk_for(500, AWS | {"disk_gb": 520}) == 520
    for target in (AWS | {"disk_gb": 300}, AWS | {"groups": [{"name": "b", "disk_gb": 300}]}):
        with pytest.raises(BadInput, match=r"target\.disk_gb: each node needs 500.*Set it to 600"):
            disk_for(500, target)
