"""A long input gets transformers' tokens in bounded memory, and a cut shows in its prediction."""

import random

import pytest

from tests.support import jobs, tokenizing
from tests.support.zoo import write_jsonl
from trainer.jobs.job import Job, inference_job
from trainer.tokenization import long_texts
from trainer.tokenization.tokenizer import TRUNCATED


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(long_texts, "LONGEST_AT_ONCE", 600)
    monkeypatch.setattr(long_texts, "WINDOW_CHARACTERS", 400)
    monkeypatch.setattr(long_texts, "MARGIN_CHARACTERS", 128)


def encoder_of(folder, kind):
    settings = tokenizing.checkpoint(folder, "masked_lm", kind)
    return Job(jobs.config(settings), "train", with_weights=False).task.encoder


@pytest.mark.parametrize("kind", tokenizing.KINDS)
def test_windows_give_the_tokens_of_the_whole_text(tmp_path, small_windows, kind):
    encoder = encoder_of(tmp_path, kind)
    rng = random.Random(0)
    texts = [tokenizing.prose(rng, 1, most) for most in (3, 30, 90, 300) for _ in range(2)]
    texts += ["", "the" + " " * 900 + "tide", "你好。" * 250, tokenizing.prose(rng, 250, 250)]
    pairs = [*zip(texts, reversed(texts), strict=True), (texts[-1], texts[-2]), (texts[-1], texts[-1])]
    texts.append("a boat " + "b" * 1500 + " at noon")
    assert encoder.ids(texts) == encoder.tokenizer(texts, add_special_tokens=False)["input_ids"]
    for own, pair in zip(encoder.encode_untruncated(pairs, special=True), pairs, strict=True):
        theirs = encoder.backend.encode(*pair)
        for field in ("ids", "type_ids", "sequence_ids", "offsets"):
            assert list(getattr(own, field)) == getattr(theirs, field), field
    for side, length in (("right", 120), ("right", 121), ("left", 121)):
        encoder.tokenizer.truncation_side = side
        for inputs in (texts, pairs):
            columns, _ = encoder.framed(inputs, length)
            wanted = encoder.tokenizer(inputs, truncation=True, max_length=length, return_token_type_ids=True)
            assert columns["tokens/ids"] == wanted["input_ids"]
            assert columns.get("tokens/types", wanted["token_type_ids"]) == wanted["token_type_ids"]
            assert columns[TRUNCATED] == [len(ids) > length for ids in encoder.tokenizer(inputs)["input_ids"]]
        once, _ = encoder.framed(texts, length, once=True)
        assert once["tokens/ids"] == encoder.framed(texts, length)[0]["tokens/ids"]


def test_the_tokenizer_sees_only_the_start_of_a_huge_text(tmp_path):
    encoder = encoder_of(tmp_path, "wordpiece")
    wanted = encoder.framed(["the tide is high. " * 20], 16)
    backend = encoder.backend
    sizes = []

    class Measured:
        def no_truncation(self):
            backend.no_truncation()

        def encode(self, text, **options):
            sizes.append(len(text))
            return backend.encode(text, **options)

        def encode_batch_fast(self, texts, **options):
            sizes.extend(map(len, texts))
            return backend.encode_batch_fast(texts, **options)

    encoder.backend = Measured()
    assert encoder.framed(["the tide is high. " * 1_200_000], 16) == wanted
    assert sum(sizes) < 100_000


@pytest.mark.parametrize(
    ("task", "whole", "cut"),
    [
        ("classification", {"text": "w1 " * 30}, {"text": "w1 " * 31}),
        ("features", {"text": "w1 " * 30}, {"text": "w1 " * 31}),
        ("embedding", {"text": "w1 " * 30}, {"text": "w1 " * 31}),
        ("masked_lm", {"text": "[MASK] " * 30}, {"text": "[MASK] " * 31}),
        ("tagging", {"text": "w1 " * 99}, {"text": "w1" + "s" * 30}),
        (
            "question_answering",
            {"question": "w1 " * 14, "context": "w2 " * 99},
            {"question": "w1 " * 15, "context": "w2"},
        ),
    ],
)
def test_only_an_input_that_loses_tokens_is_marked(zoo, tmp_path, task, whole, cut):
    settings = zoo.job(task, shallow=True, Data_predict=write_jsonl(tmp_path / "rows.jsonl", [whole, cut]))
    _, dataset = inference_job(jobs.config(settings), "predict")
    marks = zip(dataset.examples.column("examples/record"), dataset.examples.column(TRUNCATED), strict=True)
    assert set(marks) == {(0, 0), (1, 1)}
    if task == "classification":
        lines = jobs.run(tmp_path / "out", settings, "predict").predictions
        assert [line.get("truncated") for line in lines] == [None, True]
