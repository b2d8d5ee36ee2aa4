"""Data.eval_share never holds out a text that is also trained on."""

import random

import gin
import numpy as np
import pytest

import trainer
from tests.support import jobs
from tests.support.zoo import WORDS, write_jsonl
from trainer.jobs.job import training_job


def distinct_texts(count, words=6):
    rng = random.Random(count)
    return [" ".join(["?", *rng.sample(WORDS, words), "."]) for _ in range(count)]


def shuffled_copies(texts):
    copies = [copy for text in texts for copy in (text, text, f" {text.replace(' ', '  ')}")]
    random.Random(0).shuffle(copies)
    return copies


def texts_of_both_sides(settings):
    """The whole texts that each side's tokens hold. Each starts with a question mark and ends in a stop."""
    job, *sides = training_job(jobs.config(settings, Data_eval_share=0.25))
    found = []
    for side in sides:
        ids = side.examples.take(np.arange(len(side.examples)))["tokens/ids"]
        words = job.task.encoder.tokenizer.convert_ids_to_tokens(ids.tolist())
        stream = " ".join(word for word in words if not word.startswith("["))
        found.append({f"?{text.partition('.')[0]}." for text in stream.split("?")[1:] if "." in text})
    return found


def assert_divided(settings, texts):
    trained, held = texts_of_both_sides(settings)
    assert not trained & held
    assert trained | held == set(texts)
    assert len(held) == pytest.approx(len(texts) / 4, abs=2)


@gin.configurable
class OwnTask(trainer.Task):
    def read(self, split):
        return self.records_of(split)

    def encode(self, records, split):
        return trainer.Examples.of({"tokens/ids": self.encoder.ids([record["text"] for record in records])})


RECORDS = {
    "classification": lambda text, n: {"text": text, "label": "ab"[n % 2]},
    "tagging": lambda text, n: {"tokens": text.split(), "tags": [["O", "B-x"][n % 2]] * len(text.split())},
    "seq2seq": lambda text, n: {"prompt": text, "target": WORDS[n % 7]},
    "causal_lm": lambda text, n: {"text": text},
    "masked_lm": lambda text, n: {"text": text},
}


@pytest.mark.parametrize("task", RECORDS)
def test_a_texts_copies_fall_on_one_side_whatever_their_labels(zoo, tmp_path, task):
    texts = distinct_texts(40)
    records = [RECORDS[task](text, number) for number, text in enumerate(shuffled_copies(texts))]
    assert_divided(zoo.job(task, Data_train=write_jsonl(tmp_path / "rows.jsonl", records)), texts)


@pytest.mark.parametrize("task", ["causal_lm", "masked_lm"])
def test_repeated_lines_of_running_text_fall_on_one_side(zoo, tmp_path, task):
    texts = distinct_texts(40)
    (tmp_path / "lines.txt").write_text("\n".join(shuffled_copies(texts)))
    assert_divided(zoo.job(task, Data_train=str(tmp_path / "lines.txt")), texts)


def test_copies_in_two_sources_of_a_mixture_fall_on_one_side(zoo, tmp_path):
    texts = distinct_texts(40)
    first, second = (
        write_jsonl(tmp_path / f"{order}.jsonl", [{"text": text} for text in texts[::order]])
        for order in (1, -1)
    )
    assert_divided(zoo.job("causal_lm", Data_train=None, Data_mixture={first: 1, second: 1}), texts)


def test_a_users_own_records_are_compared_by_their_tokens(zoo, tmp_path):
    texts = distinct_texts(40)
    records = [{"id": number, "text": text} for number, text in enumerate(shuffled_copies(texts))]
    path = write_jsonl(tmp_path / "rows.jsonl", records)
    assert_divided(zoo.job(Run_task="@OwnTask", Data_train=path), texts)
