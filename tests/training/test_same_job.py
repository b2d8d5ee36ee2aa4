"""A job is what it was: what may not change on a resume, and how a run ends."""

import shutil

import gin
import pytest

import trainer
from tests.support import jobs
from tests.support.zoo import write_jsonl
from trainer import UserError
from trainer.config import Optimizer
from trainer.data.split import DataSchema
from trainer.jobs.best_metric import require_direction
from trainer.jobs.identity import identity, refuse_changes
from trainer.jobs.job import Job, training_job
from trainer.optim.schedules import learning_rate
from trainer.tasks.classification.task import Classification


def identity_of(settings, **more):
    return identity(*training_job(jobs.config(settings, **more)))


@gin.configurable
class Shifted(Classification):
    offset = 0

    def __init__(self, config, source, sharpness=1):
        super().__init__(config, source)

    def encoding_settings(self):
        return super().encoding_settings() | {"offset": self.offset}

    def encode(self, records, split):
        examples = super().encode(records, split)
        return examples.updated({"examples/labels": (examples["examples/labels"] + self.offset) % 3})

    def greater_is_better(self, metric):
        return False if metric == "regret" else super().greater_is_better(metric)


def test_examples_that_are_encoded_otherwise_make_another_job(zoo, monkeypatch):
    settings = zoo.job(Run_task="@Shifted")
    before = identity_of(settings)
    refuse_changes(before, identity_of(settings), "run")
    monkeypatch.setattr(Shifted, "offset", 1)
    with pytest.raises(UserError, match="training examples are encoded differently"):
        refuse_changes(before, identity_of(settings), "run")


def test_a_setting_of_the_users_own_task_may_not_be_added_or_removed(zoo):
    settings = zoo.job(Run_task="@Shifted")
    without, with_it = identity_of(settings), identity_of(settings, Shifted_sharpness=2)
    with pytest.raises(UserError, match="Shifted.sharpness was not set and is now 2"):
        refuse_changes(without, with_it, "run")
    with pytest.raises(UserError, match="Shifted.sharpness was 2 and is now not set"):
        refuse_changes(with_it, without, "run")


@pytest.mark.parametrize(
    ("metric", "setting", "wanted"),
    [
        *((name, None, False) for name in ("loss", "wer", "word_error_rate", "rmse", "regret")),
        *((name, None, True) for name in ("micro_f1", "rougeL", "recall@5", "reward_margin", "exact_match")),
        ("accuracy", False, False),
        ("surprise", True, True),
    ],
)
def test_the_name_the_task_or_a_setting_gives_the_best_scores_direction(zoo, metric, setting, wanted):
    settings = zoo.job(Run_task="@Shifted", Training_best_metric=metric, Training_greater_is_better=setting)
    assert require_direction(Job(jobs.config(settings), "train").task) is wanted


def test_a_score_of_unknown_direction_is_refused(zoo):
    with pytest.raises(UserError, match="Training.greater_is_better"):
        require_direction(Job(jobs.config(zoo.job(Training_best_metric="surprise")), "train").task)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "one_cycle"])
def test_the_only_step_of_a_run_has_the_full_rate(schedule):
    assert learning_rate(Optimizer(learning_rate=0.5, schedule=schedule), 1, 1) == 0.5


class FinishAtOnce(trainer.Callback):
    def on_start(self, run):
        self.finish()


@pytest.mark.slow
def test_a_run_that_a_callback_finished_has_an_update_and_stays_finished(zoo, tmp_path):
    settings = zoo.job(shallow=True, Run_output_dir=str(tmp_path), Data_eval=zoo.data())
    trainer.run(jobs.config(settings), callbacks=[FinishAtOnce()])
    output = jobs.Output(tmp_path)
    assert output.column("learning_rate")[0] == 0 < output.column("learning_rate")[-1]
    weights = tmp_path / "model/model.safetensors"
    before = weights.read_bytes()

    weights.write_bytes(before[:100])
    assert trainer.run(jobs.config(settings))["examples"] == 21
    assert weights.read_bytes() == before

    fewer = settings | {"Data_eval": zoo.data(rows=7)}
    assert trainer.run(jobs.config(fewer))["examples"] == output.json("eval.json")["examples"] == 7
    assert (weights.read_bytes(), output.json("status.json")["step"]) == (before, 2)

    shutil.rmtree(tmp_path / "checkpoints")
    assert trainer.run(jobs.config(fewer))["examples"] == 7
    assert trainer.run(jobs.config(fewer, Data_eval=None)) == {}
    with pytest.raises(UserError, match="--mode=eval"):
        trainer.run(jobs.config(settings))


def test_a_refused_resume_leaves_no_examples_of_the_old_columns_for_a_new_run(zoo, tmp_path):
    records = [each | {"title": "w1"} for each in zoo.records("classification")]
    settings = zoo.job(shallow=True, Data_train=write_jsonl(tmp_path / "rows.jsonl", records))
    config = jobs.config(settings, Data_text_column="title")
    began = DataSchema(columns={"text": ["text"], "label": ["label"]})
    for schema, column in ((began, "text"), (None, "title"), (began, "text")):
        train = Job(config, "train", schema=schema).datasets.dataset("train")
        assert train.split.columns["text"] == [column]
