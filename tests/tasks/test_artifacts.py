import html
import re

from markdown_it import MarkdownIt

from gpuflow.tasks import artifacts
from support.runs import made_up_record

NAMES = ["<script>", "a|b", "**b** __i__ `c`", "[x](y) ![x](y)", "R&D &amp;", "$0.5 @ 16%", "a\\"]


def test_any_name_is_shown_as_it_is_written(monkeypatch):
    pages = []
    monkeypatch.setattr(
        "prefect.artifacts.create_markdown_artifact", lambda page, *_: pages.append(page)
    )
    artifacts.attach_scores(made_up_record(metrics=dict.fromkeys([*NAMES, "two\nlines"], 1.0)))
    (page,) = pages
    cells = re.findall("<tr>\n<td>([^<]*)</td>", MarkdownIt().enable("table").render(page))
    assert [html.unescape(cell) for cell in cells] == [*NAMES, "two lines"]
    assert "&#" not in page
