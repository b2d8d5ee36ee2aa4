"""Labels mean what the file says, and a checkpoint's classes keep their weights."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy

from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer import UserError
from trainer.data.split import DataSchema
from trainer.jobs.job import Job

NLI = ["entailment", "neutral", "contradiction"]


def records(labels):
    return [{"text": f"w{row} w1", "label": label} for row, label in enumerate(labels)]


def parquet(path, rows, names, column="label"):
    """As the datasets library writes a ClassLabel column, or a list of them."""
    feature = {"_type": "ClassLabel", "names": names}
    if isinstance(rows[0][column], list):
        feature = {"_type": "Sequence", "feature": feature}
    metadata = {"huggingface": json.dumps({"info": {"features": {column: feature}}})}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows).replace_schema_metadata(metadata), path)
    return str(path)


def job_on(zoo, path, purpose="train", schema=None, task="classification", **settings):
    settings = zoo.job(task, **{f"Data_{purpose}": path} | settings)
    return Job(jobs.config(settings), purpose, schema=schema)


def labels_of(job, split="train"):
    ids = job.datasets.dataset(split).examples.column("examples/labels")
    return [job.task.problem.named(each) for each in ids]


def test_class_names_are_the_files_in_its_order_and_minus_one_is_no_label(zoo, tmp_path):
    path = parquet(tmp_path / "nli.parquet", records([2, 0, -1, 2]), NLI)
    with pytest.raises(UserError, match="row 3 has -1.*Data.skip_unlabelled"):
        labels_of(job_on(zoo, path))
    job = job_on(zoo, path, Data_skip_unlabelled=True, Classification_class_weights="balanced")
    assert job.task.classes() == NLI
    assert labels_of(job) == ["contradiction", "entailment", "contradiction"]


def test_minus_one_is_a_class_in_any_other_column(zoo, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", records([1, -1, 0]))
    assert job_on(zoo, path, Data_skip_unlabelled=True).task.classes() == ["-1", "0", "1"]


def test_lists_of_class_labels_get_their_names(zoo, tmp_path):
    path = parquet(tmp_path / "many.parquet", records([[0, 2], [], [1]]), NLI)
    assert labels_of(job_on(zoo, path)) == [["entailment", "contradiction"], [], ["neutral"]]


@pytest.mark.parametrize("purpose", ["train", "eval"])
@pytest.mark.parametrize("names", [["red", "blue", "green"], ["RED", "Blue", "green"], ["r", "bl", "gr"]])
def test_class_names_are_matched_to_a_checkpoints_by_name(zoo, tmp_path, purpose, names):
    job = job_on(zoo, parquet(tmp_path / "rows.parquet", records([0, 1, 2]), names), purpose)
    assert job.datasets.dataset(purpose).examples.column("examples/labels").tolist() == [2, 0, 1]
    assert not job.task.new_output


def test_each_file_of_a_job_is_read_by_its_own_names(zoo, tmp_path):
    train = parquet(tmp_path / "train.parquet", records([0, 1, 2]), NLI)
    turned = parquet(tmp_path / "eval.parquet", records([0, 1, 2]), NLI[::-1])
    assert labels_of(job_on(zoo, train, Data_eval=turned), "eval") == NLI[::-1]
    bare = write_jsonl(tmp_path / "eval.jsonl", records([0, "neutral", 2]))
    assert labels_of(job_on(zoo, train, Data_eval=bare), "eval") == NLI


@pytest.mark.parametrize("stored", [["0", "1", "2"], ["LABEL_0", "LABEL_1", "LABEL_2"]])
def test_a_model_with_no_class_names_is_matched_by_integer(zoo, tmp_path, stored):
    model = zoo.model(id2label=dict(enumerate(stored)))
    path = parquet(tmp_path / "nli.parquet", records([2, 0, 1]), NLI)
    assert labels_of(job_on(zoo, path, "eval", Model_name=model), "eval") == [stored[2], *stored[:2]]
    task = job_on(zoo, path, Model_name=model).task
    assert (task.classes(), task.new_output) == (NLI, False)


def test_names_that_the_model_lacks_are_not_matched_by_position_unasked(zoo, tmp_path):
    path = parquet(tmp_path / "nli.parquet", records([0, 1, 2]), NLI)
    with pytest.raises(UserError, match="'entailment'.*Classification.class_names=False"):
        labels_of(job_on(zoo, path, "eval"), "eval")
    job = job_on(zoo, path, "eval", Classification_class_names=False)
    assert labels_of(job, "eval") == ["blue", "green", "red"]


@pytest.mark.parametrize(
    ("task", "typed", "names", "kept"),
    [
        ("classification", ["amber", "red", "green", "blue"], ["blue", "green", "red", "amber"], [0, 1, 2]),
        ("classification", ["RED", "amber", "blue"], ["RED", "amber", "blue"], [2, None, 0]),
        ("tagging", ["B-a", "O", "B-x", "I-x"], ["B-x", "I-x", "O", "B-a"], [0, 1, 2]),
    ],
)
def test_classes_that_a_checkpoint_has_keep_their_head_rows(zoo, tmp_path, task, typed, names, kept):
    rows = [{"tokens": ["w1"] * len(typed), "tags": typed}] if task == "tagging" else records(typed)
    job = job_on(zoo, write_jsonl(tmp_path / "rows.jsonl", rows), task=task)
    loaded = jobs.values_of(jobs.loaded_model(job))
    before = safetensors.numpy.load_file(f"{job.source.name}/model.safetensors")
    assert job.task.classes() == names
    for part in ("weight", "bias"):
        after = loaded[f"heads.labels.output.{part}"]
        assert len(after) == len(names)
        for row, source in enumerate(kept):
            if source is not None:
                np.testing.assert_array_equal(after[row], before[f"classifier.{part}"][source])


@pytest.mark.parametrize("written", [list, json.dumps, lambda cell: str(np.array(cell))])
@pytest.mark.parametrize(
    "cells",
    [
        [[0.1, 0.9], [0.75, 0.25]],
        [[0, 1, 0], [1, 0, 1]],
        [[0, 1], [1, 0]],
        [[3, 0, 0], [1, 2, 0]],
        [[3.5], [1.25]],
    ],
    ids=["probabilities", "multi-hot", "one-hot", "votes", "one score"],
)
def test_a_number_for_each_class_is_never_taken_for_a_list_of_classes(zoo, tmp_path, written, cells):
    path = write_jsonl(tmp_path / "rows.jsonl", records(map(written, cells)))
    with pytest.raises(UserError, match="gives a number for each class"):
        job_on(zoo, path)


def test_lists_of_class_ids_are_still_labels(zoo, tmp_path):
    path = tmp_path / "rows.csv"
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("text", "labels"), ("w1", [0, 4]), ("w2", [1]), ("w3", [4, 1])])
    assert job_on(zoo, str(path)).task.classes() == ["0", "1", "4"]


def labelled(folder, column, cells):
    return write_jsonl(folder / "rows.jsonl", [{"text": "w1 w2", column: cell} for cell in cells])


@pytest.mark.parametrize(
    ("column", "cells", "separator"),
    [
        ("genre", ["noir", "war", "war|noir"], "|"),
        ("label", ["noir", "war", "war, noir"], ","),
        ("labels", ["3", "7", "3,7"], ","),
    ],
)
def test_joined_labels_are_not_taken_for_a_class_or_a_number(zoo, tmp_path, column, cells, separator):
    path = labelled(tmp_path, column, cells * 2)
    with pytest.raises(UserError, match=f'Classification.label_separator="[{separator}]"'):
        job_on(zoo, path)
    assert job_on(zoo, path, Classification_label_separator=separator).task.classes() == cells[:2]
    assert len(job_on(zoo, path, Classification_problem="single_label").task.classes()) == 3


@pytest.mark.parametrize(
    "cells",
    [
        ["(0.1, 0.9)", "(0.6, 0.4)"],
        ["0.1,0.9", "0.6,0.4"],
        ["1 0 1", "0 1 1"],
        ['{"a": 0.1, "b": 0.9}', '{"a": 1.0}'],
        ["{'war', 'noir'}", "{'noir', 'farce'}"],
        ["[war, noir]", "[noir, farce]"],
    ],
)
def test_a_collection_that_was_saved_as_text_is_not_taken_for_a_class(zoo, tmp_path, cells):
    path = labelled(tmp_path, "label", cells)
    with pytest.raises(UserError, match="several values in a cell"):
        job_on(zoo, path)


@pytest.mark.parametrize(
    ("cells", "problem"),
    [
        (["Food, drink", "Food", "Sport"], "single_label"),
        (["(0, 10]", "(10, 20]"], "single_label"),
        (["0 1", "1 0"], "single_label"),
        (["3", "5", "3,5"], "regression"),
    ],
)
def test_a_comma_or_a_bracket_alone_raises_no_doubt(zoo, tmp_path, cells, problem):
    assert job_on(zoo, labelled(tmp_path, "label", cells)).task.problem.name == problem


@pytest.mark.parametrize(
    ("cells", "mark"),
    [
        *((["0", "1"], mark) for mark in ("NA", "nan", "N/A", "null", "?", "-", "-100")),
        (["-1", "1"], "None"),
        (["false", "true"], "NA"),
        (["no", "yes"], "NA"),
        (["bad", "good"], "<NA>"),
        ([0.5, 1.5], "NA"),
    ],
)
def test_a_mark_for_a_missing_value_is_no_label(zoo, tmp_path, cells, mark):
    path = labelled(tmp_path, "label", [*cells, mark, *cells])
    with pytest.raises(UserError, match="line 3 has .* no label.*Data.skip_unlabelled"):
        labels_of(job_on(zoo, path))
    job = job_on(zoo, path, Data_skip_unlabelled=True)
    assert labels_of(job) == cells * 2
    assert job.task.classes() in (cells, None)


@pytest.mark.parametrize("cells", [["EU", "NA"], ["None", "mild"], ["-100", "0", "100"]])
def test_such_a_mark_is_a_class_among_its_like(zoo, tmp_path, cells):
    assert labels_of(job_on(zoo, labelled(tmp_path, "label", cells * 2))) == cells * 2


def under_a_header(folder, first_row, cells, name="rows.csv"):
    (folder / name).write_text(f"text,label\n{first_row}\n" + "".join(f"w1 w2,{cell}\n" for cell in cells))
    return str(folder / name)


@pytest.mark.parametrize("cells", [["1", "2", "3"], [0.5, 1.5, 4.0], ["bad", "good"]])
@pytest.mark.parametrize("units", [",(stars)", "(free text),stars"])
def test_a_row_of_units_is_no_example(zoo, tmp_path, units, cells):
    path = under_a_header(tmp_path, units, cells * 2)
    job = job_on(zoo, path, Data_eval=path)
    assert job.task.classes() in (cells, None)
    assert labels_of(job) == labels_of(job, "eval") == cells * 2
    assert "1 skipped: units" in job.datasets.dataset("train").describe()


def test_each_source_of_a_mixture_may_have_units(zoo, tmp_path):
    paths = [under_a_header(tmp_path, f",({name})", "1212", f"{name}.csv") for name in ("stars", "points")]
    assert job_on(zoo, None, Data_mixture=dict.fromkeys(paths, 1)).task.classes() == ["1", "2"]


@pytest.mark.parametrize(("rows", "first"), [(",2", ["2"]), (",blank\n,blank", ["blank", "blank"])])
def test_an_empty_text_with_a_class_is_an_example(zoo, tmp_path, rows, first):
    assert labels_of(job_on(zoo, under_a_header(tmp_path, rows, "1212"))) == [*first, *"1212"]


@pytest.mark.parametrize("row", [",57", "the review,stars"])
def test_a_row_that_may_be_a_note_or_an_example_is_refused_until_told(zoo, tmp_path, row):
    path = under_a_header(tmp_path, row, "1212")
    with pytest.raises(UserError, match="line 2 may give units.*single_label"):
        job_on(zoo, path)
    assert labels_of(job_on(zoo, path, Classification_problem="single_label"))[0] == row.split(",")[1]


def test_a_recorded_class_keeps_its_rows(zoo, tmp_path):
    path = under_a_header(tmp_path, ",(stars)\n,57", ["1", "NA", "2"])
    job = job_on(zoo, path, schema=DataSchema(classes=["(stars)", "1", "2", "57", "NA"]))
    assert labels_of(job) == ["(stars)", "57", "1", "NA", "2"]


@pytest.mark.parametrize("twin", ["Good", "good.", "ｇood"])
def test_two_spellings_of_a_label_are_refused_unless_they_are_known_to_differ(zoo, tmp_path, twin):
    labels = ["good", twin, "bad"] * 2
    path = write_jsonl(tmp_path / "rows.jsonl", records(labels))
    with pytest.raises(UserError, match="would be two classes.*single_label"):
        job_on(zoo, path)
    assert labels_of(job_on(zoo, path, Classification_problem="single_label")) == labels
    assert labels_of(job_on(zoo, path, schema=DataSchema(classes=labels[:3]))) == labels


def test_two_spellings_of_an_entity_are_refused_but_other_tags_may_differ_in_case(zoo, tmp_path):
    def tagger(*tags):
        path = write_jsonl(tmp_path / f"{tags[0]}.jsonl", [{"tokens": ["w1"] * len(tags), "tags": tags}])
        return job_on(zoo, path, task="tagging")

    with pytest.raises(UserError, match="'B-PER' and 'B-per' would be two classes"):
        tagger("B-PER", "B-per", "O")
    assert tagger("Vf", "VF", "NN").task.classes() == ["NN", "VF", "Vf"]


def tagged(path, tags, names):
    return parquet(path, [{"tokens": ["w1"] * len(each), "tags": each} for each in tags], names, "tags")


def tags_of(job, split="train"):
    ids = job.datasets.dataset(split).examples.take(np.arange(1))["tokens/labels"][1:-1]
    return [job.task.classes()[tag] if tag >= 0 else None for tag in ids]


def test_tag_names_are_the_files_in_its_order_even_those_that_no_row_has(zoo, tmp_path):
    names = ["O", "B-PER", "I-PER", "B-LOC"]
    path = tagged(tmp_path / "tags.parquet", [[1, 2, 0]], names)
    job = job_on(zoo, path, task="tagging")
    assert (job.task.classes(), tags_of(job)) == (names, ["B-PER", "I-PER", "O"])


@pytest.mark.parametrize("purpose", ["train", "eval"])
def test_tag_names_are_matched_to_a_checkpoints_by_name(zoo, tmp_path, purpose):
    path = tagged(tmp_path / "tags.parquet", [[1, 0, 0]], ["o", "b_X", "i_X"])
    job = job_on(zoo, path, purpose, task="tagging")
    assert (tags_of(job, purpose), job.task.new_output) == (["B-x", "O", "O"], False)


@pytest.mark.parametrize("mark", [-1, -100])
def test_a_word_marked_as_having_no_tag_is_neither_learnt_nor_scored(zoo, tmp_path, mark):
    path = tagged(tmp_path / "tags.parquet", [[1, mark, 0], [mark]], ["O", "B-x", "I-x"])
    with pytest.raises(UserError, match=f"row 1 has the tag {mark}.*Data.skip_unlabelled"):
        job_on(zoo, path, task="tagging")
    job = job_on(zoo, path, task="tagging", Data_skip_unlabelled=True)
    assert tags_of(job) == ["B-x", None, "O"]
    assert "1 skipped: no label" in job.datasets.dataset("train").describe()
    (record,) = job.task.read(job.datasets.split("train"))
    labels = job.task.encode([record], job.datasets.split("train"))["tokens/labels"]
    outputs = {"tokens/labels": labels, "tokens/tags": labels * 0, "tokens/loss": np.ones(len(labels))}
    scores = job.task.score(iter([(record._replace(words=["w1", "w2", "w3"]), [outputs])]))
    assert (scores.metrics["accuracy"], scores.mistakes[0]["expected"]) == (0.5, "w3: O")


def test_recorded_classes_win_over_todays_order(zoo, tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", records(["a", "b"]))
    job = job_on(zoo, path, schema=DataSchema(classes=["b", "a"]))
    assert job.datasets.dataset("train").examples.column("examples/labels").tolist() == [1, 0]
