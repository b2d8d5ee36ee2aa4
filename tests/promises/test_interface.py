"""Programs and gin files that were written for the first release keep working."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import trainer
from tests.support import jobs

RELEASED = json.loads((Path(__file__).parent / "release_1/gin_files.json").read_text())
CHANGED_DEFAULTS = {"Hardware.compilation_cache": None, "Features.pooling": None}
DEFAULTS = RELEASED["defaults"] | CHANGED_DEFAULTS
RATINGS = [
    'Model.name="start"',
    "Model.dropout=0.2",
    'Data.train="ratings.txt"',
    "Training.batch_size=8",
    "Training.steps=8",
    "Training.log_every=2",
    "Optimizer.learning_rate=3e-3",
    'Run.output_dir="stars"',
]


def released_values(config):
    return {name: config.parameters()[name] for name in RELEASED["defaults"]}


def test_every_parameter_is_accepted_and_keeps_its_default():
    assert released_values(trainer.Config()) == DEFAULTS
    bindings = [f"{name}={value!r}" for name, value in RELEASED["defaults"].items()]
    assert released_values(trainer.load_config([], bindings)) == RELEASED["defaults"]
    changes = [f"{name}={value!r}" for name, value in CHANGED_DEFAULTS.items()]
    assert trainer.load_config([], bindings + changes) == trainer.Config()


def test_the_changelog_names_each_changed_default():
    changelog = (jobs.ROOT / "CHANGELOG.md").read_text()
    for name, value in CHANGED_DEFAULTS.items():
        assert f"`{name}` is now `{value!r}`" in changelog


@pytest.mark.parametrize("path", RELEASED["files"])
def test_a_gin_file_means_the_same_by_its_name_and_as_a_users_copy(tmp_path, path):
    file = RELEASED["files"][path]
    copy = tmp_path / "copy.gin"
    copy.write_text(file["text"])
    for given in (path, str(copy)):
        assert released_values(trainer.load_config([given])) == DEFAULTS | file["sets"]


def assert_logged_as_released(release):
    wanted = [line["loss"] for line in jobs.Output(release).lines("ratings_metrics.jsonl")]
    np.testing.assert_allclose(jobs.Output("stars").losses, wanted, atol=1e-5)


@pytest.mark.slow
def test_the_example_task_trains_as_it_did(release):
    flags = [f"--gin_param={binding}" for binding in RATINGS]
    subprocess.run(
        [sys.executable, "-m", "trainer", "--gin_file=examples/star_ratings.gin", *flags], check=True
    )
    assert_logged_as_released(release)


@pytest.mark.slow
def test_it_does_so_when_pasted_into_python_c_with_the_first_of_two_configs(release):
    program = (release / "examples/star_ratings.py").read_text() + (
        f"settings = ['Run.task=@StarRatings', *{RATINGS}]\n"
        "first = trainer.load_config([], [*settings, 'StarRatings.most_stars=5'])\n"
        "second = trainer.load_config([], [*settings, 'StarRatings.most_stars=2'])\n"
        "trainer.run(first)\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_logged_as_released(release)


OWN_CLASSES = """
import gin, pytest, trainer

@gin.configurable
class Distillation:
    def __init__(self, temperature=1, rounds=1):
        self.rounds = rounds

for binding in ("Distillation.temperature=9", "Distillation.rounds=2"):
    with pytest.raises(trainer.UserError, match="Rename yours"):
        trainer.load_config([], [binding])
gin.parse_config("Distillation.rounds = 3")
config = trainer.load_config([], ["Distillation.weight=1", "trainer.Distillation.temperature=4"])
values = config.parameters()
assert (values["Distillation.weight"], values["Distillation.temperature"], Distillation().rounds) == (1, 4, 3)
"""


def test_a_binding_that_may_mean_a_users_class_of_a_scopes_name_is_refused():
    subprocess.run([sys.executable, "-c", OWN_CLASSES], check=True)
