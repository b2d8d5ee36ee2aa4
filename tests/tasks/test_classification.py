"""Labels, heads, the three problems, evaluation and prediction."""

import csv
import logging

import numpy as np
import pytest
import sklearn.metrics
import torch
import transformers

import trainer
from tests.support import jobs, reference
from tests.support import zoo as tiny
from trainer.jobs.job import Job


def table(path, labels, delimiter=",", header=("text", "label")):
    rows = [(f"w{row % 9} w{row} w{row % 4}s", *np.atleast_1d(label)) for row, label in enumerate(labels)]
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return str(path)


def texts_of(path, delimiter=","):
    with open(path, newline="") as file:
        return [row[0] for row in csv.reader(file, delimiter=delimiter)][1:]


def torch_logits(folder, texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors="pt")
    return reference.load(folder, "classification")(**inputs).logits.detach()


@pytest.fixture
def quick(zoo):
    """Only the head trains, which is all that labels bear on."""
    return zoo.job(shallow=True, Model_trainable_layers=0, Model_dropout=0.0, Training_steps=2)


@pytest.mark.parametrize(
    ("typed", "names"),
    [
        (["spam", "ham ", "ham"], ["ham", "spam"]),
        ([1, 2, 10, 5], ["1", "2", "5", "10"]),
        (["4.0", "4", "3.0"], ["3", "4"]),
    ],
)
def test_labels_are_mapped_and_named_in_the_export(quick, tmp_path, caplog, typed, names):
    path = table(tmp_path / "train.tsv", typed * 3, "\t")
    output = jobs.run(tmp_path / "run", quick, Data_train=path)
    assert "new output layer" in caplog.text
    assert reference.load(output.model, "classification").config.id2label == dict(enumerate(names))
    predictions = jobs.run(
        tmp_path / "run", quick, "predict", Model_name=output.model, Data_predict=path
    ).predictions
    wanted = torch_logits(output.model, texts_of(path, "\t")).softmax(-1)
    np.testing.assert_allclose([line["scores"] for line in predictions], wanted, atol=1e-5)
    assert [line["label"] for line in predictions] == [names[best] for best in wanted.argmax(-1)]


@pytest.mark.parametrize("typed", [["red", "blue", "green"], ["RED", "BLUE", "GREEN"], [2, 0, 1]])
def test_a_trained_head_is_kept_when_the_labels_are_its_own(quick, tmp_path, typed):
    session = jobs.session(quick, Data_train=table(tmp_path / "train.csv", typed * 2))
    assert (
        not session.weights.new and session.train.examples.column("examples/labels").tolist() == [2, 0, 1] * 2
    )


@pytest.mark.slow
def test_scores_equal_scikit_learns_at_any_batch_size(quick, zoo, tmp_path, caplog):
    settings = quick | {
        "Data_eval": zoo.data(rows=23),
        "Model_name": jobs.run(tmp_path, zoo.job(Training_steps=25)).model,
    }
    records = zoo.records("classification", 23)
    logits = torch_logits(settings["Model_name"], [record["text"] for record in records])
    true, predicted = (
        [tiny.LABELS["classification"].index(record["label"]) for record in records],
        logits.argmax(-1),
    )
    wanted = sklearn.metrics.classification_report(true, predicted, output_dict=True, zero_division=0)
    for batch_size, replicas in ((7, 1), (10, 3), (1000, 1)):
        with caplog.at_level(logging.INFO, "trainer"):
            output = jobs.run(
                tmp_path / "eval",
                settings,
                "eval",
                Training_batch_size=batch_size,
                Hardware_cpu_replicas=replicas,
            )
        scores = output.json("eval.json")
        assert (scores["examples"], scores["accuracy"]) == (23, pytest.approx(wanted["accuracy"]))
        assert scores["f1"] == pytest.approx(wanted["macro avg"]["f1-score"])
        assert scores["loss"] == pytest.approx(
            torch.nn.functional.cross_entropy(logits, torch.tensor(true)).item(), abs=1e-5
        )
        for index, ours in enumerate(scores["per_class"].values()):
            assert list(ours.values()) == pytest.approx(list(wanted[str(index)].values()))
        assert scores["confusion"]["counts"] == sklearn.metrics.confusion_matrix(true, predicted).tolist()
    assert "precision  recall" in caplog.text and "green" in caplog.text


@pytest.mark.slow
def test_mrpc_dev_gives_408_predictions_in_order_at_any_batch_size(quick, zoo, tmp_path):
    path = jobs.shared("mrpc/dev.tsv")
    settings = quick | {"Data_eval": path, "Data_predict": path, "Data_max_length": 64}
    settings["Model_name"] = jobs.run(tmp_path, settings, Data_train=path, Data_eval=None).model
    results = []
    for size in (7, 10, 1000):
        scores = jobs.run(tmp_path, settings, "eval", Training_batch_size=size).json("eval.json")
        lines = jobs.run(tmp_path, settings, "predict", Training_batch_size=size).predictions
        results.append((scores["accuracy"], [line["scores"] for line in lines]))
        assert scores["examples"] == len(lines) == 408 and scores["accuracy"] == results[0][0]
    rows = [line.split("\t")[3:] for line in jobs.Path(path).read_text().rstrip("\n").split("\n")[1:]]
    inputs = tiny.tokenizer("bert")(
        *map(list, zip(*rows, strict=True)), padding=True, truncation=True, max_length=64, return_tensors="pt"
    )
    wanted = reference.load(settings["Model_name"], "classification")(**inputs).logits.softmax(-1).detach()
    for _, scores in results:
        np.testing.assert_allclose(scores, wanted, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["lists", "separator", "columns"])
def test_multi_label_equals_pytorch(quick, tmp_path, form):
    marks = np.array([[1, 0, 1], [0, 0, 0], [0, 1, 1], [1, 0, 0]] * 2)
    named = [[name for name, mark in zip("abc", row, strict=True) if mark] for row in marks]
    texts = texts_of(table(tmp_path / "columns.csv", marks, header=("text", *"abc")))
    records = [
        {"text": text} | ({"labels": labels} if labels else {})
        for text, labels in zip(texts, named, strict=True)
    ]
    path, options = {
        "lists": (tiny.write_jsonl(tmp_path / "lists.jsonl", records), {}),
        "separator": (
            table(tmp_path / "joined.csv", ["|".join(each) for each in named]),
            {"Classification_label_separator": "|"},
        ),
        "columns": (str(tmp_path / "columns.csv"), {"Data_label_column": list("abc")}),
    }[form]
    output = jobs.run(tmp_path / "run", quick, Data_train=path, Data_eval=path, **options)
    logits, scores = torch_logits(output.model, texts), output.json("eval.json")
    assert output.json("model/config.json")["problem_type"] == "multi_label_classification"
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.tensor(marks).float())
    assert scores["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert scores["micro_f1"] == pytest.approx(sklearn.metrics.f1_score(marks, logits > 0, average="micro"))
    lines = jobs.run(
        tmp_path / "run", quick, "predict", Model_name=output.model, Data_predict=path, **options
    ).predictions
    assert [line["label"] for line in lines] == [
        ["abc"[index] for index in np.flatnonzero(row > 0)] for row in logits
    ]


def test_regression_equals_pytorch(quick, tmp_path):
    values = [0.5, 3, -1.25, 2.0, 4.75, 1.5]
    path = table(tmp_path / "scores.csv", values)
    output = jobs.run(tmp_path / "run", quick, Data_train=path, Data_eval=path)
    predicted, scores = torch_logits(output.model, texts_of(path))[:, 0], output.json("eval.json")
    assert scores["loss"] == pytest.approx(sklearn.metrics.mean_squared_error(values, predicted), rel=1e-5)
    assert scores["pearson"] == pytest.approx(np.corrcoef(values, predicted)[0, 1], abs=1e-4)
    again = jobs.run(tmp_path / "eval", quick, "eval", Model_name=output.model, Data_eval=path)
    assert again.json("eval.json") == pytest.approx(scores, abs=1e-5)


@pytest.mark.parametrize(("weights", "wanted"), [("balanced", [2 / 3, 1, 2]), ({"red": 5}, [1, 1, 5])])
def test_class_weights_and_smoothing_equal_pytorchs(quick, tmp_path, weights, wanted):
    ids = [0, 0, 0, 1, 1, 2]
    path = table(tmp_path / "train.csv", [tiny.LABELS["classification"][each] for each in ids])
    shaping = {"Classification_class_weights": weights, "Classification_label_smoothing": 0.2}
    output = jobs.run(
        tmp_path / "run", quick | shaping, Data_train=path, Data_pack=False, Training_micro_batch_size=2
    )
    criterion = torch.nn.CrossEntropyLoss(torch.tensor(wanted).float(), label_smoothing=0.2)
    assert output.losses[0] == pytest.approx(
        criterion(torch_logits(quick["Model_name"], texts_of(path)), torch.tensor(ids)).item(), abs=1e-5
    )


def test_a_held_out_share_is_fixed_stratified_and_never_trained_on(quick, zoo, tmp_path):
    settings = quick | {"Data_train": zoo.data(rows=60), "Data_eval_share": 0.2}
    session = jobs.session(settings)
    held = session.evaluation.examples.subset
    assert np.bincount(session.evaluation.examples.column("examples/labels")).tolist() == [4, 4, 4]
    assert np.array_equal(jobs.session(settings, Run_seed=5).evaluation.examples.subset, held)
    for epoch in range(3):
        seen = np.concatenate(
            [session.loader.examples(6 * epoch + step)["examples/index"] for step in range(1, 7)]
        )
        assert sorted([*seen, *held]) == list(range(60))
    assert jobs.run(tmp_path, settings).json("eval.json")["examples"] == 12


def test_changing_an_example_leaves_its_neighbour_in_the_row_alone(quick, tmp_path):
    def scores(*texts):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
        return jobs.run(tmp_path / "run", quick, "predict", Data_predict=path).predictions[-1]["scores"]

    alone = scores("w1 w2")
    assert scores("w3 w4 w5", "w1 w2") == pytest.approx(alone, abs=1e-6)
    assert scores("w9 w9 w8 w7", "w1 w2") == pytest.approx(alone, abs=1e-6)


def test_the_summary_counts_cut_skipped_and_leaked_rows(quick, tmp_path, caplog):
    (tmp_path / "train.csv").write_text(f"text,label\nw1,a\n\nw2,b\nw3,\n{'w4 ' * 50},a\n,b\nw5,a\n")
    (tmp_path / "eval.csv").write_text("text,label\nw2,b\nw7,a\n")
    paths = {"Data_train": str(tmp_path / "train.csv"), "Data_eval": str(tmp_path / "eval.csv")}
    with pytest.raises(trainer.UserError, match="train.csv line 5 has no label"):
        jobs.run(tmp_path / "run", quick, **paths)
    with caplog.at_level(logging.INFO, "trainer"):
        jobs.run(tmp_path / "run", quick, **paths, Data_skip_unlabelled=True)
    for said in (
        "5 rows",
        "1 cut at Data.max_length",
        "1 skipped: no label",
        "1 with an empty text",
        "1 with a text that is also in training",
    ):
        assert said in caplog.text


def test_an_eval_label_that_training_never_saw_names_its_row(quick, tmp_path):
    path = table(tmp_path / "eval.csv", ["red", "grean"])
    with pytest.raises(trainer.UserError, match="eval.csv line 3: the label 'grean'.*Did you mean green"):
        jobs.run(tmp_path / "run", quick, Data_eval=path)
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_a_model_with_no_trained_head_is_not_evaluated(zoo):
    with pytest.raises(trainer.UserError, match="no trained classification head"):
        Job(jobs.config(zoo.job(Model_name=zoo.model(head="masked_lm"), Data_eval=zoo.data())), "eval")


def test_a_stray_word_among_scores_does_not_turn_them_into_classes(quick, tmp_path):
    with pytest.raises(trainer.UserError, match="except 'high' at scores.csv line 4"):
        jobs.session(quick, Data_train=table(tmp_path / "scores.csv", ["0.5", "3", "high", "1.5"]))
