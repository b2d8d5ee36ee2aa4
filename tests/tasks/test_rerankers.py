"""A head with one logit learns and scores as sentence-transformers' CrossEncoder does."""

import json
import shutil

import datasets
import numpy as np
import pytest
import sklearn.metrics
import torch

import trainer
from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer.data.split import DataSchema
from trainer.jobs.job import Job

PAIRS = [["w1 w2", "w3"], ["w4", "w5 w6 " * 20], ["w7 w8 w9", "w1 w1"], ["w2", "w8s"]]
IDENTITY = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}


def one_logit(zoo, folder, keeps_template=False, **changes):
    shutil.copytree(zoo.model(shallow=True, id2label={0: "LABEL_0"}), folder)
    if not keeps_template:
        (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def scored_pairs(folder, labels):
    records = [
        {"query": query, "passage": passage, "label": label}
        for (query, passage), label in zip(PAIRS, labels * 2, strict=True)
    ]
    return write_jsonl(folder / "pairs.jsonl", records)


@pytest.mark.parametrize(
    ("changes", "labels", "problem"),
    [
        ({}, [0, 1], "binary"),
        ({}, [False, True], "binary"),
        ({}, [0.25, 1], "regression"),
        (IDENTITY, [0.25, 1], "binary"),
        (IDENTITY, [0, 3], "regression"),
        ({"problem_type": "regression"}, [0, 1], "regression"),
    ],
)
def test_the_loss_follows_from_the_checkpoint_and_the_labels(zoo, tmp_path, changes, labels, problem):
    path = scored_pairs(tmp_path, labels)
    settings = {"Model_name": one_logit(zoo, tmp_path / "start", **changes), "Data_train": path}
    for purpose in ("train", "eval"):
        job = Job(jobs.config(settings, Data_eval=path), purpose)
        assert job.task.problem.name == problem
        assert job.datasets.dataset(purpose).examples.column("examples/labels").tolist() == labels * 2


def named_pairs(folder, names):
    rows = datasets.Dataset.from_dict({"query": ["w1"] * 4, "passage": ["w2"] * 4, "label": [0, 1, 1, 1]})
    rows.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(folder / "pairs.parquet")
    return str(folder / "pairs.parquet")


@pytest.mark.parametrize(
    ("names", "targets"),
    [
        (["not_duplicate", "duplicate"], [0, 1, 1, 1]),
        (["entailment", "not_entailment"], [1, 0, 0, 0]),
        (["Relevant", "Irrelevant"], [1, 0, 0, 0]),
        (["yes", "no"], [1, 0, 0, 0]),
    ],
)
def test_class_names_say_which_class_is_the_positive_one(zoo, tmp_path, names, targets):
    path = named_pairs(tmp_path, names)
    settings = {"Model_name": one_logit(zoo, tmp_path / "start"), "Data_train": path, "Data_eval": path}
    for purpose in ("eval", "train"):
        job = Job(jobs.config(settings, Classification_class_weights="balanced"), purpose)
        assert job.datasets.dataset(purpose).examples.column("examples/labels").tolist() == targets
    assert job.task.class_weights == pytest.approx([targets.count(0) / targets.count(1)])


def test_class_names_that_do_not_say_are_refused(zoo, tmp_path):
    path = named_pairs(tmp_path, ["ham", "spam"])
    settings = {"Model_name": one_logit(zoo, tmp_path / "start"), "Data_train": path}
    with pytest.raises(trainer.UserError, match="ham, spam.*Classification.class_names=False"):
        Job(jobs.config(settings), "train")
    assert Job(jobs.config(settings, Classification_class_names=False), "train").task.problem.name == "binary"


def test_a_setting_or_recorded_classes_overrule_it(zoo, tmp_path):
    settings = {
        "Model_name": one_logit(zoo, tmp_path / "start"),
        "Data_train": scored_pairs(tmp_path, [0, 1]),
    }
    told = Job(jobs.config(settings, Classification_problem="regression"), "train")
    resumed = Job(jobs.config(settings), "train", schema=DataSchema(classes=["0", "1"]))
    assert (told.task.problem.name, resumed.task.problem.name) == ("regression", "single_label")


def test_a_cross_encoder_that_needs_its_chat_template_is_not_scored_without(zoo, tmp_path):
    with pytest.raises(trainer.UserError, match="scores with a chat template"):
        trainer.load(one_logit(zoo, tmp_path / "start", keeps_template=True, **IDENTITY))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["saved", "identity", "regression"])
def test_losses_scores_and_exports_agree_with_a_cross_encoder(zoo, tmp_path, kind):
    from sentence_transformers import CrossEncoder

    def assert_same_scores(folder):
        wanted = CrossEncoder(folder, device="cpu").predict(PAIRS)
        lines = trainer.load(folder).predict(PAIRS)
        np.testing.assert_allclose([line["label"] for line in lines], wanted, atol=1e-5)
        return wanted

    start = one_logit(
        zoo, tmp_path / "start", kind == "regression", **(IDENTITY if kind == "identity" else {})
    )
    if kind == "saved":
        saved = CrossEncoder(start, max_length=12, prompts={"ask": "w9 "}, default_prompt_name="ask")
        start = str(tmp_path / "saved")
        saved.save_pretrained(start, create_model_card=False)
        assert_same_scores(start)
    labels = [0, 3] if kind == "regression" else [0, 1]
    path = scored_pairs(tmp_path, labels)
    settings = {"Model_name": start, "Data_train": path, "Data_eval": path, "Model_dropout": 0.0}
    settings |= {"Training_steps": 2, "Training_log_every": 1, "Model_trainable_layers": 0}
    length = 12 if kind == "saved" else 20
    if kind != "saved":
        settings["Data_max_length"] = length
    if kind == "identity":
        settings["Classification_class_weights"] = {"1": 3}
    run = jobs.run(tmp_path / "run", settings, Hardware_xla=False)
    scores = assert_same_scores(run.model)
    if kind == "regression":
        return
    before = CrossEncoder(start, max_length=length, device="cpu", activation_fn=torch.nn.Identity())
    criterion = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0 if kind == "identity" else 1.0))
    loss = criterion(before.predict(PAIRS, convert_to_tensor=True), torch.tensor(labels * 2).float())
    assert run.losses[0] == pytest.approx(loss.item(), abs=1e-5)
    is_chosen = scores > (0 if kind == "identity" else 0.5)
    found = run.json("eval.json")
    assert found["f1"] == pytest.approx(sklearn.metrics.f1_score(labels * 2, is_chosen))
    assert found["average_precision"] == pytest.approx(
        sklearn.metrics.average_precision_score(labels * 2, scores)
    )
