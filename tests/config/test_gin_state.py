"""A program that uses gin itself keeps its bindings."""

import gin
import pytest

import trainer
from trainer.config import gin_state
from trainer.config.loading import bindings_of_the_job, put_in_force


@gin.configurable
def server(port=0, log=None):
    return port, log


@gin.configurable
def own_task(margin=0, depth=0):
    return margin, depth


@pytest.fixture(autouse=True)
def programs_bindings():
    with gin_state.unlocked(), gin_state.restoring_bindings():
        yield


def test_loading_a_config_leaves_them_even_when_they_are_locked_or_it_fails():
    log = object()
    gin.parse_config("PORT = 80\nserver.port = %PORT")
    gin.bind_parameter("server.log", log.__hash__)
    gin.finalize()
    trainer.load_config([], ["Training.steps=3"])
    with pytest.raises(trainer.UserError):
        trainer.load_config([], ["server.port=1", "Training.steps=0"])
    assert server()[0] == 80 and gin.query_parameter("server.log") == log.__hash__
    assert gin.config_is_locked()


def test_a_config_takes_back_only_what_it_bound():
    gin.bind_parameter("server.port", 80)
    first = trainer.load_config([], ["server.port=1", "own_task.depth=2"])
    assert (server()[0], own_task()) == (1, (0, 2))
    trainer.load_config([], [])
    assert (server()[0], own_task()) == (80, (0, 0))
    put_in_force(first)
    gin.clear_config()
    put_in_force(first)
    assert own_task() == (0, 2)


def test_what_the_program_has_bound_for_its_task_is_recorded_with_the_job():
    gin.parse_config("own_task.margin = 5\nown_task.depth = 6\nserver.port = 80")
    config = trainer.load_config([], ["Run.task=@own_task", "own_task.depth=7"])
    assert config.run.task() == (5, 7)
    assert bindings_of_the_job(config) == {"own_task.depth": "7", "own_task.margin": "5"}


@pytest.mark.slow
def test_a_loaded_model_leaves_them_all(zoo):
    gin.bind_parameter("server.port", 80)
    trainer.load_config([], ["own_task.depth=2"])
    model = trainer.load(zoo.model(shallow=True), ["server.port=1"])
    assert (server()[0], own_task()) == (80, (0, 2))
    model.predict(["w1"])
    assert (server()[0], own_task()) == (80, (0, 2))
