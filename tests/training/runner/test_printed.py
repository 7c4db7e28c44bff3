from gpuflow.training.formats.events import Journal, JournalTail
from gpuflow.training.runner.curves import CurveWatcher
from gpuflow.training.runner.printed import PrintedMetrics

PATTERNS = {"step": r"iter (\d+)", "loss": r"loss:? (\S+)", "accuracy": r"acc=(\S+)"}


def test_printed_numbers_become_curves_and_scores_from_the_lowest_rank_of_this_start(tmp_path):
    (journal := Journal(tmp_path)).write("log", rank=0, text="iter 9: loss 9, acc=9")
    journal.write("restoring")
    watcher = CurveWatcher(tmp_path, [], patterns=PATTERNS)
    for rank, text in [
        (0, "iter 1: loss \x1b[1m2.5\x1b[0m, 10 ms"),
        (1, "iter 1: loss 7"),
        (0, "the loss is not a number"),
        (0, "iter 2: loss: 1e-1."),
        (1, "iter 3: loss 7"),
    ]:
        journal.write("log", rank=rank, text=text)
    watcher.look()
    assert JournalTail(tmp_path).new_events()[-1]["curves"] == {"loss": [[1, 2.5], [2, 0.1]]}
    assert PrintedMetrics(tmp_path, PATTERNS).last_values() == {"loss": 0.1}
    journal.write("log", rank=1, text="acc=93.5%")
    assert PrintedMetrics(tmp_path, PATTERNS).last_values() == {"loss": 0.1, "accuracy": 93.5}
