"""The threshold above which a multi-label classifier predicts a label."""

import logging
import re

import numpy as np
import pytest
import sklearn.metrics
import tensorflow as tf

import trainer
from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.labels.vocabulary import Labels
from trainer.metrics.classification import best_threshold
from trainer.tasks.classification.problems import MultiLabel


@pytest.mark.parametrize("seed", range(3))
def test_no_threshold_has_a_higher_f1_in_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    true = (rng.random((30, 4)) < 0.2).astype(int)
    scores = (0.1 * true + 0.25 * rng.random(true.shape)).astype(np.float32)
    precision, recall, _ = sklearn.metrics.precision_recall_curve(true.ravel(), scores.ravel().round(3))
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
    scores = scores.round(3)
    found = sklearn.metrics.f1_score(true, scores > np.float32(best_threshold(true, scores)), average="micro")
    assert found == pytest.approx(best)


def test_the_estimate_never_uses_a_threshold_that_was_fitted_on_the_same_rows():
    true = np.array([[1, 0], [1, 0]])
    scores = np.array([[0.4, 0.3], [0.2, 0.1]], np.float32)  # Each row alone has a perfect threshold.
    (advice,) = MultiLabel(Labels.new(["a", "b"])).advise_on_threshold(true, scores)
    assert "micro_f1 is 0.000" in advice and "about 0.500" in advice


@pytest.mark.slow
def test_a_suggested_threshold_is_remembered_by_the_export(zoo, tmp_path, caplog):
    caplog.set_level(logging.INFO, "trainer")
    texts = [record["text"] for record in zoo.records("classification", 40)]
    records = [{"text": text, "labels": [f"c{number % 5}"]} for number, text in enumerate(texts)]
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    settings = zoo.job(
        shallow=True, Data_train=file, Data_eval=file, Training_steps=20, Training_eval_every=20
    )
    run = jobs.run(tmp_path / "run", settings, Optimizer_learning_rate=1e-2)
    assert run.json("eval.json")["micro_f1"] == 0
    threshold = float(re.search(r"Classification.threshold=([\d.]+)", caplog.text)[1])

    jobs.run(run.folder, settings, Optimizer_learning_rate=1e-2, Classification_threshold=threshold)
    assert run.json("status.json")["resumed_from"] == 20 and run.json("eval.json")["micro_f1"] > 0.2
    model = trainer.load(run.folder)
    lines = model.predict(texts)
    assert [line["label"] for line in lines] == [
        [name for name, score in zip(model.labels, line["scores"], strict=True) if score > threshold]
        for line in lines
    ]
    settings["Model_name"] = run.model
    assert (
        jobs.run(tmp_path / "eval", settings, "eval").json("eval.json")["f1"] == run.json("eval.json")["f1"]
    )
    served = tf.saved_model.load(jobs.run(run.folder, settings, "export").path("saved_model/1"))
    labels = served.signatures["serving_default"](text=tf.constant(texts))["label"].numpy().astype(str)
    assert [list(filter(None, row)) for row in labels] == [line["label"] for line in lines]
