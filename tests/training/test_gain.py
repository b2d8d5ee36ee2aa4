"""The scores before step 1, the replies in the report, and the warning that a run has barely learnt."""

import html
import logging
from pathlib import Path

import pytest

import trainer
from tests.callbacks.test_callbacks import Recorder
from tests.support import jobs
from tests.support.zoo import write_jsonl

MARKUP = "<script>alert(1)</script>"


class Evaluations(trainer.Callback):
    def __init__(self):
        self.steps = []

    def on_evaluation(self, step, scores):
        self.steps.append(step)


@pytest.mark.slow
def test_the_starting_scores_survive_a_stop_and_count_for_nothing_else(zoo, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    # At this rate the model only gets worse, so the starting one would be the best.
    settings = zoo.job(
        shallow=True, Data_eval=zoo.data(), Training_best_metric="loss", Optimizer_learning_rate=3.0
    )
    wanted = jobs.run(tmp_path / "start", settings, "eval").json("eval.json")["loss"]
    config = jobs.config(settings, Run_output_dir=str(tmp_path / "run"))
    seen = Evaluations()
    with pytest.raises(trainer.Interrupted):
        trainer.run(config, callbacks=[seen, Recorder(2, "stop")])
    scores = trainer.run(config, callbacks=[seen])
    run = jobs.Output(tmp_path / "run")
    assert run.json("job.json")["start"]["scores"]["loss"] == pytest.approx(wanted, abs=1e-6)
    assert scores["loss"] > wanted
    assert (run.column("step"), seen.steps) == ([1, 2, 3, 4, 5], [3, 5])
    assert caplog.text.count("Before training:") == 1
    assert f"loss {wanted:.4f} -> {scores['loss']:.4f}" in caplog.text
    assert f"from {wanted:.4f}" in Path(run.path("report.html")).read_text()


@pytest.mark.parametrize(("rate", "warns"), [(1e-5, True), pytest.param(1e-2, False, marks=pytest.mark.slow)])
def test_a_run_that_has_barely_learnt_says_so(zoo, tmp_path, caplog, rate, warns):
    settings = zoo.job(
        Model_name=zoo.model(head="masked_lm", shallow=True), Data_eval=zoo.data(), Training_steps=99
    )
    run = jobs.run(tmp_path, settings, Optimizer_learning_rate=rate, Training_eval_every=99)
    for text in (caplog.text, Path(run.path("report.html")).read_text()):
        assert ("barely learnt" in text and "find_lr" in text) == warns


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "family", "more"),
    [
        (
            "causal_lm",
            "llama",
            {"Data_as_chat": True, "Hardware_cpu_replicas": 2, "Hardware_sharding": "full"},
        ),
        ("preference", "llama", {}),
        ("seq2seq", "t5", {}),
    ],
    ids=str,
)
def test_the_report_shows_replies_before_and_after_as_text(zoo, tmp_path, task, family, more):
    records = zoo.records(task, 3)
    records[0]["prompt"] = f"w1 {MARKUP}"
    settings = zoo.job(task, family, shallow=True, Data_eval=write_jsonl(tmp_path / "eval.jsonl", records))
    run = jobs.run(tmp_path / "run", settings | more, Training_report_replies=2, Optimizer_learning_rate=0.05)
    page = Path(run.path("report.html")).read_text()
    assert MARKUP not in page and html.escape(MARKUP) in page
    asking = {"Generation.max_new_tokens": 5, "Data.as_chat": more.get("Data_as_chat", False)}
    replies = [
        trainer.load(model, asking).predict([record["prompt"] for record in records[:2]])
        for model in (settings["Model_name"], run.model)
    ]
    assert replies[0] != replies[1]
    for pair in zip(*replies, strict=True):
        cells = (
            f'<td class="text" dir="auto">{line["text"]}{" …" * ("truncated" in line)}</td>' for line in pair
        )
        assert "".join(cells) in page
