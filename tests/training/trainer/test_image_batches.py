import io

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional

from gpuflow.training.trainer.batches import Feeder
from gpuflow.training.trainer.image_batches import _plain_jpeg, why_no_nvjpeg
from gpuflow.training.trainer.preprocess import ImageLoader
from gpuflow.training.trainer.resize import fit_all
from gpuflow.training.trainer.samples import Samples
from support.ranks import ImageBench

pytestmark = pytest.mark.slow

ON_GPU = {"device": "cuda", "backend": "nccl"}


def picture(seed, size=(200, 150)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(file := io.BytesIO(), kind, quality=95, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif


FOR_THE_GPU = {
    "4:2:0": encoded(picture(0)),
    "4:2:2": encoded(picture(1), subsampling=1),
    "4:4:4": encoded(picture(2), subsampling=0),
    "grey": encoded(picture(3).convert("L")),
    "odd and upright": encoded(picture(4, (97, 231))),
    "small": encoded(picture(5, (31, 30)), subsampling=0),
}
FOR_THE_CPU = {
    "progressive": encoded(picture(6), progressive=True),
    "turned": encoded(picture(7), exif=turned()),
    "CMYK": encoded(picture(8).convert("CMYK")),
    "coded as RGB": encoded(picture(9), keep_rgb=True),
    "huge": encoded(picture(10, (2400, 1800))),
    "PNG": encoded(picture(11).convert("RGBA"), "PNG"),
}


def test_only_plain_jpegs_are_left_to_the_gpu():
    files = FOR_THE_GPU | FOR_THE_CPU | {"empty": b"", "torn": FOR_THE_GPU["grey"][:30]}
    assert {name for name, content in files.items() if _plain_jpeg(content)} == set(FOR_THE_GPU)


@pytest.mark.parametrize("capability", [(7, 0), (7, 5), (8, 6)])
def test_a_gpu_without_a_jpeg_engine_leaves_them_to_the_cpu(monkeypatch, capability):
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: capability)
    assert why_no_nvjpeg(torch.device("cuda")) == "this GPU has no JPEG engine"


def bench_of(folder, contents, side=64):
    for split in ("train", "test"):
        for number, content in enumerate(contents):
            (parent := folder / f"images/{split}/{number % 2}").mkdir(parents=True, exist_ok=True)
            # The end differs, so that no file is another's copy.
            (parent / f"{number}.jpg").write_bytes(content + f"{split}{number}".encode())
    return ImageBench(folder, folder / "images", side)


def fetched(bench, device, augment, batches, notes=None):
    samples = Samples(bench.dataset, "train", 0, bench.dataset.samples("train"), bench.shards)
    feeder = Feeder(samples, bench.preprocessing, torch.device(device), 4, 0, augment)
    if notes is not None:
        feeder.decode_jpegs_on_gpu(notes.append)
    return feeder.fetch((np.array(ids, np.int64), "seed") for ids in batches)


def assert_alike(on_gpu, on_cpu):
    for (x, y), (expected, labels) in zip(on_gpu, on_cpu, strict=True):
        assert torch.equal(y.cpu(), labels) and x.dtype == torch.uint8
        # Of 255. The two decoders round and enlarge the colour planes differently.
        assert (x.cpu().float() - expected).abs().mean((1, 2, 3)).max() < 2


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [[], ["crop"]])
def test_every_kind_of_file_looks_the_same_from_the_gpu(tmp_path, augment):
    bench, notes = bench_of(tmp_path, [*(FOR_THE_GPU | FOR_THE_CPU).values()]), []
    batches = [range(12), *([number] for number in range(12)), [], [*range(12)] * 12]
    on_gpu = fetched(bench, "cuda:0", augment, batches, notes)
    assert_alike(on_gpu, fetched(bench, "cpu", augment, batches))
    assert not notes


@pytest.mark.gpu
def test_batches_are_whole_while_the_gpu_is_busy(tmp_path):
    bench = bench_of(tmp_path, [encoded(picture(seed)) for seed in range(80)])
    batches = [np.random.default_rng(seed).permutation(80) for seed in range(20)]
    work, copies = torch.randn(4096, 4096, device="cuda"), []
    for x, y in fetched(bench, "cuda:0", ["crop"], batches, []):
        for _ in range(10):
            work @ work
        copies.append((x.clone(), y.clone()))
    assert_alike(copies, fetched(bench, "cpu", ["crop"], batches))


@pytest.mark.gpu
@pytest.mark.parametrize(("good_calls", "said"), [(0, "nvJPEG fails here"), (1, "nvJPEG refuses")])
def test_what_nvjpeg_cannot_take_goes_through_the_cpu(tmp_path, monkeypatch, good_calls, said):
    from torchvision.io import decode_jpeg

    left = [decode_jpeg] * good_calls

    def failing(*arguments):
        if not left:
            raise RuntimeError("nvjpegDecodeBatched failed: 4")
        return left.pop()(*arguments)

    monkeypatch.setattr("torchvision.io.decode_jpeg", failing)
    bench, notes, batches = bench_of(tmp_path, [*FOR_THE_GPU.values()]), [], [range(6)] * 2
    assert_alike(fetched(bench, "cuda:0", [], batches, notes), fetched(bench, "cpu", [], batches))
    assert len(notes) == 1 and said in notes[0]


@pytest.mark.gpu
@pytest.mark.parametrize("gpu_decode", [True, False])
def test_a_model_learns_from_jpegs_in_replayed_steps(tmp_path, gpu_decode):
    bench = bench_of(tmp_path, [encoded(picture(number % 2)) for number in range(70)])
    options = {"epochs": 6, "lr": 0.003, "augment": ["crop", "trivial", "flip"], **ON_GPU}
    outcome = bench.train(1, "cnn", workers=2, gpu_decode=gpu_decode, **options)
    assert outcome.notes == "Steps are replayed as CUDA graphs"
    assert outcome.confusion.trace() == 70


def test_gpu_decode_without_a_gpu_is_said_to_do_nothing(tmp_path):
    bench = bench_of(tmp_path, [encoded(picture(number % 2)) for number in range(20)])
    outcome = bench.train(1, "cnn", gpu_decode=True)
    assert outcome.notes == "JPEGs are decoded on the CPU, since this run has no GPU"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("crops", [False, True])
def test_a_batch_is_resized_as_torchvision_resizes_each_image(device, crops):
    torch.manual_seed(0)
    sizes = [(375, 500), (500, 333), (32, 32), (7, 90), (1, 1), (33, 35), (901, 64)]
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
    loader = ImageLoader({"shape": [3, 32, 32]}, ["crop"] * crops)
    boxes = [loader.draw_box(each) for each in images]
    expected = [
        functional.resized_crop(image.float(), **box, size=[32, 32])
        if box
        else functional.center_crop(functional.resize(image.float(), [32]), [32])
        for image, box in zip(images, boxes, strict=True)
    ]
    fitted = fit_all([each.to(device) for each in images], boxes, 32).permute(0, 3, 1, 2)
    torch.testing.assert_close(fitted.cpu().float(), torch.stack(expected), rtol=0, atol=0.8)
