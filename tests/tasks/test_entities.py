"""A tagger's words and entities in raw text."""

import random

import numpy as np
import pytest
import tensorflow as tf
import transformers
from seqeval.metrics.sequence_labeling import get_entities

from tests.support import jobs
from trainer.jobs.job import inference_job
from trainer.tasks.tagging import data as tagging_data
from trainer.tasks.tagging.serving import find_entities

TEXT = ' w1  "w2"/(w3), ¿w4? «w5»—$6\t東京 café😀'


def test_raw_text_has_berts_words():
    backend = transformers.BertTokenizer(do_lower_case=False).backend_tokenizer
    words = backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(TEXT))
    assert tagging_data.split_words(TEXT) == [word for word, _ in words]


def predict(zoo, path, tags, names=("B-x", "I-x", "O")):
    """The line for the file's row, from a model that gives its words these tags."""
    model = zoo.model(head="tagging", shallow=True, id2label=dict(enumerate(names)))
    settings = zoo.job("tagging", shallow=True, Model_name=model, Data_predict=str(path))
    job, dataset = inference_job(jobs.config(settings), "predict")
    ((_, record),) = dataset.records
    outputs = {
        "tokens/labels": np.zeros(len(tags)),
        "tokens/tags": np.array([names.index(tag) for tag in tags]),
        "tokens/score": np.arange(len(tags)) / 4,
    }
    return job.task.predict(record, [outputs])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", " (w1  w2)/w3 w4 w5\n"),
        ("a.jsonl", '{"text": " (w1  w2)/w3 w4 w5"}\n'),
        ("a.json", '[" (w1  w2)/w3 w4 w5"]'),
    ],
)
def test_entities_are_placed_in_the_text_as_it_was_written(zoo, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    line = predict(zoo, tmp_path / name, ["O", "B-x", "I-x", "O", "O", "B-x", "O", "O"])
    assert line["words"] == ["(", "w1", "w2", ")", "/", "w3", "w4", "w5"]
    assert line["entities"] == [
        {"text": "w1  w2", "label": "x", "start": 2, "end": 8, "score": 0.375},
        {"text": "w3", "label": "x", "start": 10, "end": 12, "score": 1.25},
    ]


@pytest.mark.parametrize(("names", "wanted"), [(("x", "O"), ["w1. w2"]), (("x", "y"), ["w1.", "w2"])])
def test_given_words_stay_whole_and_bare_tags_are_grouped_only_beside_o(zoo, tmp_path, names, wanted):
    (tmp_path / "a.jsonl").write_text('{"tokens": ["w1.", "w2"]}\n')
    line = predict(zoo, tmp_path / "a.jsonl", ["x", "x"], names)
    assert [entity["text"] for entity in line["entities"]] == wanted


def test_served_entities_are_seqevals():
    names = ["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "xy")]
    rng = random.Random(0)
    rows = [rng.choices(names, k=rng.randrange(7)) for _ in range(200)]
    logits = tf.one_hot([names.index(tag) for row in rows for tag in row], len(names))
    segments = tf.ragged.constant([["é"] * len(row) for row in rows])
    found = find_entities(segments, tf.range(len(logits), dtype=tf.int64), logits, names)
    columns = [found[f"entity_{name}"].to_list() for name in ("labels", "starts", "ends")]
    for row, *own in zip(rows, *columns, strict=True):
        spans = [(label.decode(), start, end - 1) for label, start, end in zip(*own, strict=True)]
        assert spans == get_entities(row)
