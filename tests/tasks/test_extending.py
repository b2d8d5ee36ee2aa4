"""The documented example of a user's own task and Keras model."""

import gin
import numpy as np
import pytest

import trainer
from tests.support import jobs
from trainer.config.gin_state import restoring_bindings
from trainer.jobs.job import Job


def run(folder, mode="train", **settings):
    bindings = jobs.bindings(settings | {"Run_output_dir": str(folder)})
    trainer.run(trainer.load_config([str(jobs.ROOT / "examples/star_ratings.gin")], bindings), mode)
    return jobs.Output(folder)


@pytest.fixture
def ratings(tmp_path, zoo):
    path = tmp_path / "ratings.txt"
    path.write_text("".join(f"{1 + row % 5}\t{f'w{row % 5} ' * 3}w{10 + row}\n" for row in range(20)))
    return {"Model_name": zoo.model(head="features"), "Data_train": str(path), "Data_eval": str(path)}


def test_an_own_task_learns_and_its_export_scores_the_same(tmp_path, ratings):
    ratings |= {"Training_steps": 80, "Optimizer_learning_rate": 0.02, "Training_eval_every": 80}
    trained = run(tmp_path / "run", **ratings)
    assert trained.json("eval.json")["mae"] < 0.3
    again = run(tmp_path / "eval", "eval", **ratings | {"Model_name": trained.model})
    assert again.json("eval.json") == pytest.approx(trained.json("eval.json"), abs=1e-5)
    saved = trainer.load_config([trained.path("config.gin")])
    assert saved.run.task.__name__ == "StarRatings" and saved.own_bindings == (
        ("StarRatings.most_stars", "5"),
    )
    with pytest.raises(trainer.UserError, match="StarRatings.most_stars was 5 and is now 6"):
        run(tmp_path / "run", **ratings, StarRatings_most_stars=6)


def test_each_config_keeps_its_tasks_own_parameters(ratings):
    def loaded(*own):
        bindings = ["import examples.star_ratings", "Run.task=@StarRatings", *jobs.bindings(ratings)]
        return trainer.load_config([], [*bindings, *own])

    configs = [loaded("MOST=7", "StarRatings.most_stars=%MOST"), loaded(), loaded("StarRatings.most_stars=9")]
    assert [Job(config, "train").task.most_stars for config in configs * 2] == [7, 5, 9] * 2
    latest = loaded("StarRatings.most_stars=6")
    with restoring_bindings():
        gin.bind_parameter("StarRatings.most_stars", 8)  # a program's own binding still wins
        assert Job(latest, "train").task.most_stars == 8


@gin.configurable
class CollatesWithoutThePart(trainer.Task):
    def collate(self, examples, split, epoch):
        return examples


@gin.configurable
class AugmentsAsReleased(trainer.Task):
    def augment(self, examples, split, epoch):
        return examples


@pytest.mark.parametrize(
    "task, message",
    [
        ("@CollatesWithoutThePart", "has collate, which would be ignored. Add trainer.Batching"),
        ("@AugmentsAsReleased", "augment is now trainer.Batching.collate"),
    ],
)
def test_a_method_that_would_never_be_called_is_refused(tmp_path, zoo, task, message):
    with pytest.raises(trainer.UserError, match=message):
        jobs.run(tmp_path, zoo.job(Run_task=task))


@pytest.mark.slow
def test_an_own_keras_model_is_layout_independent_and_reloads(tmp_path, zoo):
    settings = zoo.job(Model_keras_model="@bag_of_words", Data_eval=zoo.data(), Training_steps=24)
    settings |= {"Optimizer_learning_rate": 0.05, "Training_eval_every": 24}
    one = run(tmp_path / "one", **settings)
    two = run(tmp_path / "two", **settings, Hardware_cpu_replicas=2, Training_micro_batch_size=2)
    np.testing.assert_allclose(one.losses, two.losses, atol=1e-4)
    sharded = run(tmp_path / "sharded", **settings, Hardware_cpu_replicas=2, Hardware_sharding="full")
    np.testing.assert_allclose(one.losses, sharded.losses, atol=1e-4)
    assert one.losses[-1] < 0.7 * one.losses[0]
    again = run(tmp_path / "eval", "eval", **settings | {"Model_name": one.model})
    assert again.json("eval.json")["loss"] == pytest.approx(one.json("eval.json")["loss"], abs=1e-5)
    with pytest.raises(trainer.UserError, match="Set Model.keras_model"):
        run(tmp_path / "eval", "eval", **settings | {"Model_name": one.model, "Model_keras_model": None})
