"""The run report, the learning-rate plot and the model card."""

import math
import re
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from trainer.reports.card import model_card
from trainer.reports.charts import rate_report
from trainer.reports.run import RunReport, run_report

MARKUP = [
    '</pre></title></svg><script>alert(1)</script><img src="x">',
    "**b** _i_ ~~s~~ [a](b) ![a](b) <b> &amp; {{ 7 * 7 }} snake_case",
    "a | b \\| `c` ``d`` \\",
    "x\n---\nlicense: mit\n---\n# heading\n\n    code",
    "1. first",
    "- item",
    "> quote",
    "---",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def report(title="Run", config_text="", metrics=(), **given):
    return run_report(title, RunReport(**{"summary": {}, "lines": metrics} | given), config_text)


def card(**given):
    empty = {"base_model": "org/base", "task": "tagging", "data": {}, "settings": {}, "scores": None}
    return model_card(**empty | {"notes": [], "pipeline_tag": "token-classification"} | given)


def class_scores(labels):
    counts = 9 * np.eye(len(labels), dtype=int)
    counts[-1, 0] = 3
    row = {"precision": 0.5, "recall": 0.25, "f1": 1 / 3, "support": 12}
    return {
        "examples": 1200,
        "accuracy": 0.91234,
        "per_class": dict.fromkeys(labels, row),
        "confusion": {"labels": labels, "counts": counts.tolist()},
    }


def chart_titles(html):
    return re.findall("<figcaption><b>(.*?)</b>", html)


def test_reports_do_not_import_tensorflow():
    code = "import sys, trainer.reports; sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_every_logged_quantity_has_a_chart():
    line = {"loss": 1.0, "learning_rate": 5e-5, "grad_norm": 2, "loss_scale": 32768, "tokens_per_second": 9e3}
    scored = {"eval_loss": 0.5, "eval_accuracy": 0.8, "eval_perplexity": 31.0, "order_loss": 0.1}
    html = report(metrics=[{"step": 1} | line, {"step": 2} | line | scored])
    assert chart_titles(html) == [
        "Loss",
        "Evaluation scores",
        "Evaluation perplexity",
        "Learning rate",
        "Speed",
        "Gradient norm",
        "Loss scale",
    ]
    assert all(name in Page(html).text for name in scored)


@pytest.mark.parametrize("losses", [[0.0], [2.5], [1, 1, 1], [None, math.nan, 1, math.inf], [-3, 1e38]])
def test_odd_values_still_draw(losses):
    html = report(metrics=[{"step": n, "loss": loss, "grad_norm": None} for n, loss in enumerate(losses, 1)])
    assert chart_titles(html) == ["Loss"]
    assert "circle" in Page(html).tags
    assert not re.search(r"\b(nan|inf)\b", html)


@pytest.mark.parametrize("values", [[1e-12, 3e-12], [-1.7e308, 1.7e308], [1e9, 1e9 + 1], [5e-324, 0]])
def test_values_of_any_magnitude_get_an_axis(values):
    html = report(metrics=[{"step": n, "eval_perplexity": value} for n, value in enumerate(values, 1)])
    assert Page(html).tags.count("circle") == 2


@pytest.mark.parametrize("steps", [1, 3, 10])
def test_the_step_axis_has_whole_numbers(steps):
    html = report(metrics=[{"step": steps, "loss": 1.0}])
    step_axis = html.partition("axis bottom")[2].partition("axis left")[0]
    labels = re.findall(r">([\d.]+)</text>", step_axis)
    assert str(steps) in labels and all(map(str.isdigit, labels))


def test_a_run_without_steps_says_so():
    assert "No steps were logged" in report()


def test_a_long_run_is_thinned_but_keeps_its_spike():
    metrics = [{"step": step, "loss": 50.0 if step == 54_321 else 0.0} for step in range(1, 100_001)]
    html = report(metrics=metrics)
    assert len(html) < 50_000
    assert re.search(r"L [\d.]+ 0.0 L", html), "no point reaches the top of the plot"


@pytest.mark.parametrize(("classes", "cut"), [(2, False), (77, False), (1000, True)])
def test_confusion_matrix_shows_the_mistakes_at_any_size(classes, cut):
    html = report(scores=class_scores([f"c{index}" for index in range(classes)]))
    assert f"c{classes - 1} → c0: 3 (25.0%)" in html
    assert ("classes with the most mistakes" in html) == cut
    assert len(html) < 200_000


@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text_in_the_report(text):
    def page(text):
        mistake = {"text": text, "expected": text, "predicted": text, "loss": None}
        html = report(
            title=text,
            summary={text: text},
            metrics=[{"step": 1, f"eval_{text}": 7}],
            scores=class_scores([text, "other"]) | {text: 1},
            mistakes=[mistake],
            config_text=text,
        )
        return Page(html)

    assert page(text).tags == page("plain").tags
    assert page(text).text.count(text) >= 8
    assert not page(text).attributes & {"src", "href"}


def test_broken_unicode_can_be_written():
    report(title="half \ud83d").encode()
    card(notes=["half \ud83d"]).encode()


def test_rate_plot_marks_the_suggestion_on_a_log_axis():
    svg = ElementTree.fromstring(
        rate_report([1e-6, 1e-5, 1e-4, 1e-3, 1e-2], [2, 1, 0.5, 1e9, math.nan], 1e-5)
    )
    places = {text.text: text.get("x") for text in svg.findall(".//{*}text")}
    first, second, third = (float(places[label]) for label in ("1e-6", "1e-5", "1e-4"))
    assert second - first == pytest.approx(third - second, abs=0.2)
    assert svg.find(".//*[@id='suggested']").get("d").startswith(f"M{second} ")
    assert {"suggested 1e-5", "losses are capped at 4.0000"} <= set(places)


@pytest.mark.parametrize("losses", [[], [1.0], [math.nan]])
def test_rate_plot_of_a_test_that_ended_at_once(losses):
    ElementTree.fromstring(rate_report([1e-7] * len(losses), losses, 1e-7))


def test_card_has_front_matter_and_the_facts():
    text = card(data={"Train": "a.csv"}, settings={"Run.seed": 3}, scores=class_scores(["no", "yes"]))
    data = ModelCard(text).data
    assert (data.base_model, data.pipeline_tag) == ("org/base", "token-classification")
    for fact in ("Train: `a.csv`", "Run.seed: `3`", "| accuracy | 0.9123 |", "| yes | 0.5000 |"):
        assert fact in text


def test_a_local_checkpoint_is_not_the_cards_base_model():
    assert ModelCard(card(base_model=None)).data.base_model is None


@pytest.mark.parametrize("text", MARKUP)
def test_users_text_stays_text_in_the_card(text):
    def parsed(text):
        both = {text: text}
        scores = class_scores([text, "other"])
        written = card(task=text, data=both, settings=both, scores=scores, notes=[text])
        read = ModelCard(written)
        return read.data.to_dict(), Page(MarkdownIt().enable(["table", "strikethrough"]).render(read.text))

    (data, page), (plain_data, plain_page) = parsed(text), parsed("plain")
    assert data == plain_data
    assert page.tags == plain_page.tags
    assert page.text.count(" ".join(text.split())) >= 8
