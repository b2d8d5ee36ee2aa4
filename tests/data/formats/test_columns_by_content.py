"""A column is chosen by what it holds as well as by its name, and none that belongs is left out."""

import random

import pytest

from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer import UserError
from trainer.config import Data
from trainer.data.formats.column_choice import Needs, choose_columns
from trainer.data.readers import open_table
from trainer.data.split import DataSchema, Split
from trainer.jobs.job import Job

CELLS = {
    "sentences": lambda rng, row: f"the parcel numbered {rng.randrange(10**6)} came late",
    "chinese": lambda rng, row: "我们去公园散步" + chr(0x4E00 + row),
    "rare": lambda rng, row: "" if row % 6 else f"a remark on the row numbered {row}",
    "bits": lambda rng, row: row % 2,
    "stars": lambda rng, row: 1 + row % 5,
    "counts": lambda rng, row: rng.randrange(10**6),
    "classes": lambda rng, row: ["good", "bad", "fair"][row % 3],
    "codes": lambda rng, row: f"T-{rng.randrange(10**6)}",
    "links": lambda rng, row: f"https://example.org/{rng.choice('abc')}{chr(97 + row)}",
    "times": lambda rng, row: f"2024-05-01 10:{row:02}",
    "days": lambda rng, row: f"2024-05-0{1 + row % 4}",
    "seconds": lambda rng, row: 1.7e9 + rng.random(),
    "splits": lambda rng, row: ["train", "test"][row % 2],
    "turns": lambda rng, row: [{"role": "user", "content": f"where is parcel {row}"}],
    "lists": lambda rng, row: ["the first choice", f"choice {row}"],
}
CLASSIFICATION = {"label": "required", "pair": True}


def save(folder, columns, file="rows.jsonl"):
    rng = random.Random(0)
    kinds = dict(column.split(":") for column in columns.split())
    records = [{name: CELLS[kind](rng, row) for name, kind in kinds.items()} for row in range(24)]
    return write_jsonl(folder / file, records)


def chosen(path, needs=CLASSIFICATION, schema=None, **settings):
    data = Data(**settings)
    table = open_table(path, data)
    split = Split("train", path, schema=schema or DataSchema())
    return " ".join(table.columns[index] for index in choose_columns(table, split, Needs(data, **needs)).used)


@pytest.mark.parametrize(
    ("columns", "wanted"),
    [
        ("rating:stars verified_reviews:sentences feedback:bits", "verified_reviews rating"),
        ("comments:counts title:chinese label:classes", "title label"),
        ("text:counts body:sentences label:classes", "body label"),
        ("feedback:classes verbatim:sentences", "verbatim feedback"),
        ("post:links story:sentences when:times label:bits", "story label"),
        ("question:counts sentence:sentences label:bits", "sentence label"),
        ("input:counts parity:classes", "input parity"),
        ("idx:counts question:sentences sentence:sentences label:bits", "question sentence label"),
        ("title:sentences text:sentences label:bits", "text label"),
        ("text:sentences response:sentences intent:classes", "text intent"),
        ("text:sentences context:classes label:bits", "text label"),
        ("text:sentences language:classes", "text language"),
    ],
)
def test_choices(tmp_path, columns, wanted):
    assert chosen(save(tmp_path, columns)) == wanted


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("text:classes verbatim:sentences label:bits", '"text" or "verbatim". Set Data.text_column'),
        ("comment:rare verbatim:sentences label:bits", '"comment" or "verbatim". Set Data.text_column'),
        ("text:sentences lang:classes spam:bits", '"lang" or "spam". Set Data.label_column'),
        ("text:sentences score:counts toxic:bits", '"score" or "toxic". Set Data.label_column'),
        ("question:sentences context:sentences label:bits", '"context" would be left out.*Data.pair_column'),
        ("prompt:sentences response:sentences label:bits", '"response" would be left out'),
        ("text:sentences text2:sentences label:bits", '"text2" would be left out'),
        ("text1:sentences text2:sentences text3:sentences label:bits", '"text3" would be left out'),
        ("tweet:sentences target:classes stance:bits", '"target" or "stance". Set Data.label_column'),
        ("source:links messages:turns label:bits", '"messages" would be left out'),
        ("question:sentences A:codes B:codes C:codes label:stars", '"A" and "B" and "C" would be left out'),
        ("sentence:sentences aspect:classes label:bits", '"aspect" would be left out'),
        ("question:sentences choices:lists label:stars", '"choices" would be left out'),
    ],
)
def test_two_readings_or_a_lost_field_stop_the_job(tmp_path, columns, message):
    with pytest.raises(UserError, match=message):
        chosen(save(tmp_path, columns))


def test_settings_answer_the_question(tmp_path):
    path = save(tmp_path, "question:sentences context:sentences label:bits")
    assert chosen(path, pair_column="context") == "question context label"
    assert chosen(path, text_column="question") == "question label"
    with pytest.raises(UserError, match='"context" would be left out'):
        chosen(path, needs={})


def test_numbers_may_be_the_source_of_a_text_to_generate(tmp_path):
    assert chosen(save(tmp_path, "input:counts spelt:sentences"), {"target": "required"}) == "input spelt"


def test_recorded_columns_win_over_todays_choice(tmp_path):
    path = save(tmp_path, "title:sentences text:sentences label:bits")
    assert chosen(path, schema=DataSchema(columns={"text": ["title"], "label": [2]})) == "title label"


@pytest.mark.parametrize("columns", ["text:sentences ticket:codes", "text:sentences order:counts"])
def test_a_different_id_in_each_row_is_not_taken_for_labels(zoo, tmp_path, columns):
    settings = zoo.job(Data_train=save(tmp_path, columns))
    with pytest.raises(UserError, match="24 distinct values in 24 rows.*Data.label_column"):
        Job(jobs.config(settings), "train")
    assert len(Job(jobs.config(settings, Data_label_column=1), "train").task.classes()) == 24


def both_files(zoo, folder, train, evaluation):
    settings = zoo.job(Data_train=save(folder, train), Data_eval=save(folder, evaluation, "eval.jsonl"))
    return Job(jobs.config(settings), "train").datasets.for_training()


@pytest.mark.parametrize(
    ("train", "evaluation", "message"),
    [
        ("review:sentences label:bits", "review:sentences text:sentences label:bits", "Data.text_column"),
        ("text:sentences title:sentences label:bits", "title:sentences label:bits", "Data.text_column"),
        ("text:sentences label:bits paid:bits", "text:sentences paid:bits", 'be "paid".*Data.label_column'),
    ],
)
def test_evaluation_never_scores_another_column_than_training_reads(
    zoo, tmp_path, train, evaluation, message
):
    with pytest.raises(UserError, match=message):
        both_files(zoo, tmp_path, train, evaluation)


def test_two_files_may_name_their_columns_differently(zoo, tmp_path):
    _, evaluation = both_files(zoo, tmp_path, "text:sentences label:bits", "sentence:sentences class:bits")
    assert evaluation.split.columns == {"text": ["sentence"], "label": ["class"]}


def test_ids_that_come_twice_are_not_taken_for_labels(zoo, tmp_path):
    records = [{"text": f"w{row % 40} w1", "thread": f"T-{row // 2}"} for row in range(60)]
    with pytest.raises(UserError, match="30 distinct values in 60 rows.*Data.label_column"):
        Job(jobs.config(zoo.job(Data_train=write_jsonl(tmp_path / "rows.jsonl", records))), "train")


@pytest.mark.parametrize("column", ["seen:days", "created_at:seconds", "part:splits", "fold:stars"])
def test_a_date_or_a_split_is_not_taken_for_labels(zoo, tmp_path, column):
    settings = zoo.job(Data_train=save(tmp_path, f"text:sentences {column}"))
    with pytest.raises(UserError, match="not its label.*Data.label_column"):
        Job(jobs.config(settings), "train")
    assert (
        len(Job(jobs.config(settings, Data_label_column=1), "train").datasets.dataset("train").examples) == 24
    )


def test_whole_numbers_that_all_differ_can_be_predicted(zoo, tmp_path):
    settings = zoo.job(Data_train=save(tmp_path, "text:sentences price:counts"))
    task = Job(jobs.config(settings, Classification_problem="regression"), "train").task
    assert task.problem.labels.names == ["price"]


@pytest.mark.parametrize("task", ["classification", "tagging", "question_answering", "causal_lm", "seq2seq"])
def test_the_summary_lists_the_columns_that_are_not_used(zoo, tmp_path, task):
    records = [record | {"seen_at": f"2024-05-{row:02}"} for row, record in enumerate(zoo.records(task))]
    settings = zoo.job(task, Data_train=write_jsonl(tmp_path / "rows.jsonl", records))
    assert 'not used: "seen_at")' in Job(jobs.config(settings), "train").datasets.dataset("train").describe()


def test_the_summary_lists_the_columns_of_a_conll_file_that_are_not_used(zoo, tmp_path):
    (tmp_path / "a.conll").write_text("w1 NN B-x\nw2 VB O\n\nw3 NN O\n")
    job = Job(jobs.config(zoo.job("tagging", Data_train=str(tmp_path / "a.conll"))), "train")
    assert "tags: column 2; not used: column 1)" in job.datasets.dataset("train").describe()


def test_a_table_with_a_word_a_row_is_not_taken_for_sentences(zoo, tmp_path):
    records = [{"sentence_id": row // 6, "word": f"w{row}", "tag": "O"} for row in range(24)]
    settings = zoo.job("tagging", Data_train=write_jsonl(tmp_path / "rows.jsonl", records))
    with pytest.raises(UserError, match="is one word.*Data.text_column"):
        Job(jobs.config(settings), "train")
    assert Job(jobs.config(settings, Data_text_column="word"), "train").task.counts == {"O": 24}
