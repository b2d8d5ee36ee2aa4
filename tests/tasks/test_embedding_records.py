"""How the embedding task reads its records: positives, negatives, judgements and distances."""

import numpy as np
import pytest

from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.errors import UserError
from trainer.jobs.job import Job
from trainer.tasks.embedding import false_negatives


def open_job(zoo, tmp_path, records, **settings):
    file = write_jsonl(tmp_path / "rows.jsonl", records)
    return Job(jobs.config(zoo.job("embedding", Data_train=file, **settings)), "train")


def read(zoo, tmp_path, records, **settings):
    job = open_job(zoo, tmp_path, records, **settings)
    return list(job.task.read(job.datasets.split("train"))), job.datasets.dataset("train").describe()


def test_positives_and_negatives_may_be_lists_or_missing(zoo, tmp_path):
    records = [
        {"query": "w1", "pos": ["w2", "w7"], "pos_2": "", "neg": ["w3", "w4"], "negative_id": 7, "neg_2": ""},
        {"query": "w5", "pos": ["w2"], "pos_2": "w8", "neg": [], "negative_id": 8, "neg_2": "w6"},
    ]
    groups, summary = read(zoo, tmp_path, records)
    assert [" ".join(group.texts) for group in groups] == [
        "w1 w2 w3 w4",
        "w1 w7 w3 w4",
        "w5 w2 w6",
        "w5 w8 w6",
    ]
    assert 'not used: "negative_id"' in summary


@pytest.mark.parametrize(
    ("texts", "column", "cells", "settings", "scores"),
    [
        (("query", "passage"), "relevant", [1, 0, 1], {}, [1, 0, 1]),
        (("anchor", "positive"), "isRelevant", [True, False, False], {}, [1, 0, 0]),
        (("question", "answer"), "relevance", [3, 0, 2], {}, [3, 0, 2]),
        (("query", "document"), "irrelevant", ["yes", "no", "no"], {}, [-1, 0, 0]),
        (("query", "passage"), "relevant", [1, 1, 1], {}, [None] * 3),
        (("query", "passage"), "relevant", [1, 0, 1], {"Data_label_column": []}, [None] * 3),
        (("anchor", "positive"), "checked", [1, 0, 1], {}, [None] * 3),
        (("sentence1", "sentence2"), "distance", [0.5, 2.5, 1], {}, [-0.5, -2.5, -1]),
        (("query", "passage"), "edit_distance", [4, 2, 7], {}, [-4, -2, -7]),
        (("sentence1", "sentence2"), "distance", [1, 2, 3], {"Data_label_column": "distance"}, [-1, -2, -3]),
        (("sentence1", "sentence2"), "distance", [1, 2, 3], {"Embedding_higher_is_closer": True}, [1, 2, 3]),
        (("sentence1", "sentence2"), "score", [1, 2, 3], {"Embedding_higher_is_closer": False}, [-1, -2, -3]),
    ],
)
def test_a_judgement_counts_and_a_distance_is_no_similarity(
    zoo, tmp_path, texts, column, cells, settings, scores
):
    records = [{texts[0]: f"w{n} w9", texts[1]: f"w8 w{n}", column: cell} for n, cell in enumerate(cells)]
    groups, _ = read(zoo, tmp_path, records, **settings)
    assert [group.score for group in groups] == scores


def test_a_list_of_passages_takes_its_judgements_in_order(zoo, tmp_path):
    groups, _ = read(zoo, tmp_path, [{"query": "w1", "passages": ["w2", "w3"], "is_selected": [0, 1]}])
    assert [(group.texts, group.score) for group in groups] == [(["w1", "w2"], 0), (["w1", "w3"], 1)]


def test_a_positive_is_no_negative_though_its_row_is_in_another_step(zoo, tmp_path):
    pairs = [("w1", "w11"), ("w2", "w12"), ("w3", "w11 "), ("w4", "w1"), ("w1", "w12")]
    job = open_job(zoo, tmp_path, [{"anchor": anchor, "positive": positive} for anchor, positive in pairs])
    train = job.datasets.dataset("train")
    step = job.task.collate(train.examples.take(np.arange(8)), train.split, 0)
    marks = false_negatives.unpack_marks(step["examples/targets"][::2], 4).numpy()
    # The first anchor meets its other positive, a copy of its own in tokens, and itself.
    assert marks.astype(int).tolist() == [[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]]
    assert [job.task.text_of(group) for group in job.task.read(train.split)] == ["w1", "w2", "w3", "w4", "w1"]


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (lambda n: {"sentence1": f"w{n} w1", "sentence2": f"w2 w{n}"}, {}, "no pairs to embed"),
        (lambda n: {"premise": f"w{n} w1", "hypothesis": f"w2 w{n}", "label": n % 3}, {}, "may hold classes"),
        (lambda n: {"anchor": f"w{n}", "positive": "w2", "score": 1}, {}, "same score"),
        (lambda n: {"anchor": f"w{n}", "positive": "w2" * (n != 4)}, {}, 'line 5: "positive" is empty'),
        (lambda n: {"anchor": [f"w{n}", "w3"], "positive": "w2"}, {}, "holds 2 values"),
        (lambda n: {"query": f"w{n}", "passage": "w2", "useful": n % 2}, {}, '"useful" may say which pairs'),
        (lambda n: {"query": f"w{n}", "passage": "w2", "rank": n % 3}, {}, '"rank" may say which pairs'),
        (lambda n: {"query": f"w{n}", "pos": "w2", "neg": "w3", "relevant": n % 2}, {}, "has negatives"),
        (lambda n: {"query": f"w{n}", "docs": ["w2", "w3"], "labels": [n % 2]}, {}, "1 scores for 2 texts"),
        (
            lambda n: {"anchor": f"w{n}", "positive": "w2", "negatives": "['w3', 'w4']"},
            {},
            "not a text or a list",
        ),
        (
            lambda n: {"anchor": f"w{n}", "positive": "w2"},
            {"Training_batch_size": 1},
            "nothing to be compared",
        ),
        (lambda n: {"anchor": f"w{n}", "positive": "w2"}, {"Embedding_prompt": "query"}, "no such prompt"),
    ],
)
def test_data_that_would_teach_the_wrong_thing_is_refused(zoo, tmp_path, row, settings, message):
    with pytest.raises(UserError, match=message):
        read(zoo, tmp_path, [row(number) for number in range(9)], **settings)
