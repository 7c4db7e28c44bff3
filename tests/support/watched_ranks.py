"""Runs a rank of the trainer, and leaves what it has sent or held in its attempt's folder."""

import json
import threading
import time
from pathlib import Path

import torch.distributed as dist
import transformers

from gpuflow.training.trainer.main import main
from gpuflow.training.trainer.text import sampling, saving


def counting_what_is_sent(attempt):
    sent = []
    for name in ("all_reduce", "broadcast"):

        def counted(tensor, *arguments, original=getattr(dist, name), **options):  # noqa: B008
            sent.append(tensor.nbytes)
            return original(tensor, *arguments, **options)

        setattr(dist, name, counted)
    # As between two machines, which share no memory.
    Path.readlink = lambda _: Path("/dev/null")
    main(attempt)
    (attempt / "sent.json").write_text(json.dumps(sent))


def watching_memory(attempt):
    def anonymous():
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("RssAnon"))

    def watch():
        while True:
            peak[0] = max(peak[0], anonymous() - before)
            time.sleep(0.002)

    assert transformers.LlamaForCausalLM, "Its import is no part of the model"
    saving._FILE_BYTES, before, peak = 10 << 20, anonymous(), [0]
    sampling._SPARE_TOKENS = 0
    threading.Thread(target=watch, daemon=True).start()
    main(attempt)
    (attempt / f"peak-{threading.get_native_id()}").write_text(str(peak[0]))
