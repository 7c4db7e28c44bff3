import base64
import io
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image

from gpuflow.core.progress import GpusSampled, MetricsLogged, StageEnded, StepsTaken
from gpuflow.core.report.charts import picture_url, plot
from gpuflow.core.report.page import render
from gpuflow.core.result import Check, NodeSummary, Verdict
from gpuflow.core.run.history import History
from gpuflow.core.run.record import Baseline, DataSummary, Mistake
from gpuflow.core.run.scores import score
from gpuflow.training.tasks.classification import Classification
from support.runs import made_up_record

HOSTILE = '"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def page_of(confusion, classes):
    metrics, per_class = score(Classification(), {"confusion": confusion}, classes)
    verdict = Verdict(passed=False, checks=[Check(passed=False, text=HOSTILE)], champion=1)
    verdict.champion_metrics = {"f1": 0.4321, HOSTILE: 1}
    record = made_up_record(status="rejected", version=2, verdict=verdict, error=HOSTILE)
    record.metrics, record.per_class, record.confusion = metrics, per_class, confusion
    record.nodes = [NodeSummary(name="a", address="", gpus=[HOSTILE])]
    for update in (
        StageEnded("train", 3, succeeded=False),
        StepsTaken(10, 0.5, 1),
        GpusSampled("a", [[50, 100, 900]], 1000),
        GpusSampled("a", [[100, 300, 900]], 1010),
        MetricsLogged({HOSTILE: [(0, -1.5)]}),
    ):
        record.history.hear(update)
    record.history.add_recovery(f"a is gone {HOSTILE}")
    return Page(render(record))


def test_it_shows_the_run_loads_nothing_and_keeps_text_as_text():
    page = page_of([[5, 1], [0, 7]], ["<script>", HOSTILE])
    assert ("script" in page.tags, page.sources) == (False, [])
    shown = "Rejected: test@2", "0.4321", "its own run recorded", "75%", "300 of 900", "a is gone"
    assert [text for text in (*shown, HOSTILE, "Training loss") if text not in page.text] == []


def test_with_1000_classes_a_lone_mistake_is_named_and_can_be_seen():
    confusion = np.eye(1000, dtype=int) * 50
    confusion[7, 7], confusion[7, 901] = 0, 50
    page = page_of(confusion.tolist(), [f"class-{number}" for number in range(1000)])
    assert re.search(r"Commonest mistakes.*?class-7class-90150", page.text, re.DOTALL)
    assert len(page.text) < 100_000
    (source,) = page.sources
    picture = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert picture.getpixel((450, 3)) == (220, 38, 38)


@pytest.mark.parametrize(
    "values",
    [[0.0], [2.0], [2.3, 1e-9], [1e30, 1, 0], [0.5, 0.5], [-3, -3], [-1e308, 1e308], [5e-324, 1]],
)
def test_any_values_fit_their_plot(values):
    drawn = plot("reward", [[], list(enumerate(values))])
    ((_, points),) = drawn.lines
    assert all(0 <= place <= 100 for point in points for place in point)
    assert 2 <= len(drawn.y_ticks) <= 9


def test_gpu_curves_join_all_nodes_by_the_second():
    history = History()
    for node, gpus, at in [
        ("a", [[100, 10, 99], [80, 30, 99]], 500.0),
        ("b", [[10, 20, 99]], 500.2),
        ("a", [[30, 5, 99]], 510.0),
    ]:
        history.hear(GpusSampled(node, gpus, at))
    assert history.all_curves() == {
        "gpu/busy_percent": [(0, 50), (10, 20)],
        "gpu/memory_mib": [(0, 30), (10, 20)],
    }


def test_the_curve_stays_small_and_follows_a_resume():
    history = History()
    for step in [*range(1, 5001), 4000]:
        history.hear(StepsTaken(step, float(step), 0))
    steps = [step for step, _ in history.losses]
    assert len(steps) <= 600
    assert (steps[-1], max(np.diff([0, *steps])) < 50) == (4000, True)


def test_it_shows_what_has_changed_since_the_champion():
    def data(source, *classes):
        return DataSummary(
            source=source, samples={"train": 1234}, classes=dict.fromkeys(classes, 617)
        )

    record = made_up_record(data=data(HOSTILE, "kept", "new"))
    record.metrics, record.per_class = score(
        Classification(), {"confusion": [[3, 1], [0, 4]]}, ["kept", "new"]
    )
    before = score(Classification(), {"confusion": [[4, 0], [0, 4]]}, ["kept", "gone"])[1]
    settings = {"train.lr": (0.5, HOSTILE)}
    record.baseline = Baseline(
        data=data("old", "kept", "gone"), per_class=before, settings=settings
    )
    picture = picture_url([1, 1], "AAAA")
    record.mistakes = [
        Mistake(label="kept", predicted="new", confidence=0.97, sample=HOSTILE, picture=picture)
    ]
    page = Page(render(record))
    assert ("script" in page.tags, page.sources) == (False, [picture])
    shown = (
        "lost: gone",
        "added: new",
        "1,234",
        f"train.lr{HOSTILE}0.5",
        "-0.1429",
        f"new at 97%{HOSTILE}",
    )
    assert [text for text in shown if text not in page.text] == []
