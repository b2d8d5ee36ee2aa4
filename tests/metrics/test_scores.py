"""Scores mean what their names say, whatever the tags or the script."""

import numpy as np
import pytest
import sacrebleu

from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.data.formats.rows import TextRow
from trainer.jobs.job import Job
from trainer.metrics.entities import EntityCounts, are_entities, usual_spellings
from trainer.metrics.generation import Rouge, corpus_scores


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("O B-PER I-PER", True),
        ("O B I", True),
        ("O B-PER M-PER E-PER X", True),
        ("o b_per i_per", True),
        ("0 B-PER", True),
        ("0 1 2", False),
        ("LABEL_0 LABEL_1", False),
        ("NOUN VERB ADJ", False),
        ("N V O S E D P", False),
    ],
)
def test_which_tags_are_entities(tags, wanted):
    assert are_entities(tags.split()) == wanted


@pytest.mark.parametrize("tags", ["O B-x I-x", "0 B-x I-x", "o b-x i-x", "Other B_x I_x"])
def test_words_outside_entities_earn_nothing_however_the_tags_are_spelt(tags):
    outside, begins, inside = tags.split()
    counts = EntityCounts(usual_spellings(tags.split()))
    counts.add([outside, begins, inside, outside, begins], [outside, begins, inside, outside, outside])
    scores = counts.scores()
    assert (scores["precision"], scores["recall"], list(scores["per_class"])) == (1, 0.5, ["x"])


def test_bare_ids_get_scores_by_word_and_none_for_entities(zoo, tmp_path):
    path = write_jsonl(tmp_path / "tags.jsonl", [{"tokens": ["w1"] * 4, "tags": [0, 0, 1, 2]}])
    job = Job(
        jobs.config(zoo.job("tagging", Data_train=path, Model_name=zoo.model(head="masked_lm"))), "train"
    )
    (record,) = job.task.read(job.datasets.split("train"))
    outputs = {
        "tokens/labels": np.array([0, 0, 1, 2]),
        "tokens/tags": np.zeros(4, int),
        "tokens/loss": np.ones(4),
    }
    scores = job.task.score(iter([(record, [outputs])])).metrics
    assert scores.keys() == {"accuracy", "per_class"}
    assert scores["accuracy"] == 0.5
    assert scores["per_class"]["0"] == {
        "precision": 0.5,
        "recall": 1,
        "f1": pytest.approx(2 / 3),
        "support": 2,
    }


@pytest.mark.parametrize(
    ("text", "reference", "splitter"),
    [
        ("We walk in the park, and talk.", "We walk in the park, then talk.", "13a"),
        ("我们明天去公园散步，好吗？", "我们今天去公园散步，好吗？", "zh"),
        ("明日は公園でコーヒーを飲みます。", "今日は公園でコーヒーを飲みます。", "char"),
        ("เราไปเดินเล่นที่สวน", "เราไปวิ่งเล่นที่สวน", "char"),
        ("हम कल पार्क में घूमने जाएँगे", "हम आज पार्क में घूमने जाएँगे", "13a"),
    ],
)
def test_bleu_is_sacrebleus_with_the_splitter_for_the_script(text, reference, splitter):
    wanted = sacrebleu.corpus_bleu([text], [[reference]], tokenize=splitter).score
    assert 20 < wanted < 100
    assert corpus_scores([text], [reference], lowercase=False)["bleu"] == pytest.approx(wanted)


def test_chinese_rows_count_by_character_in_a_file_of_several_languages():
    references = ["one two three four", "eins zwei drei vier", "我们去公园散步"]
    texts = [*references[:2], "我 们 去 公 园 散 步"]  # as WordPiece decodes it
    assert corpus_scores(texts, references, lowercase=False)["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("text", "reference", "rouge1", "rouge2"),
    [
        ("我们去公园散步", "我们去公园散步", 1, 1),
        ("我们去BERT。", "他们去BERT", 3 / 4, 2 / 3),
        ("कि किताब", "का किताब", 1 / 2, 0),  # the first words differ only in a vowel sign
        ("Мы идём домой", "мы идём туда", 2 / 3, 1 / 2),
    ],
)
def test_rouge_counts_each_scripts_words(text, reference, rouge1, rouge2):
    assert Rouge().score_pair(reference, text)[:2] == pytest.approx([rouge1, rouge2])


def test_a_perfect_chinese_output_has_full_marks_in_seq2seq(zoo, monkeypatch):
    task = Job(jobs.config(zoo.job("seq2seq")), "train").task
    monkeypatch.setattr(task, "predict", lambda record, outputs: {"text": record.target})
    scores = task.score(iter([(TextRow("w1", "我们去公园散步", ""), [])])).metrics
    assert scores == pytest.approx({"bleu": 100, "chrf": 100, "rouge1": 1, "rouge2": 1, "rougeL": 1})
