"""Callbacks: what they are told, what they may ask for, and what happens when one raises."""

import os

import gin
import pytest

import trainer
from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs
from tests.support.forks import fork_server
from trainer.checkpoints import format as checkpoint_format

OWN_MODULE = """
import gin, trainer

@gin.configurable
class Own(trainer.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_log(self, line):
        if line["step"] == self.step:
            getattr(self, self.action)()
"""


@gin.configurable
class Recorder(trainer.Callback):
    def __init__(self, at=None, action=None, hook="on_log"):
        self.trigger = (hook, at)
        self.action = action
        self.events = []

    def _note(self, hook, step, value):
        self.events.append((hook, step, value))
        if (hook, step) == self.trigger:
            if self.action == "raise":
                raise ZeroDivisionError("mine")
            getattr(self, self.action)()

    def told(self, hook):
        return [(step, value) for name, step, value in self.events if name == hook]

    def on_start(self, run):
        self._note("on_start", run.step, run)

    def on_log(self, line):
        self._note("on_log", line["step"], dict(line))
        line.clear()  # which must harm nobody

    def on_evaluation(self, step, scores):
        self._note("on_evaluation", step, scores)

    def on_checkpoint(self, step, path):
        self._note("on_checkpoint", step, checkpoint_format.read_marker(path, step)["step"])

    def on_end(self, state, scores):
        self._note("on_end", state, scores)


@pytest.fixture(scope="module")
def settings(zoo):
    return zoo.job(shallow=True, Data_eval=zoo.data(rows=7), Training_steps=6, Checkpoints_every_steps=4)


def run(folder, settings, *callbacks):
    return trainer.run(jobs.config(settings, Run_output_dir=str(folder)), callbacks=list(callbacks))


def test_the_hooks_across_a_stop_and_a_failure(settings, tmp_path):
    first = Recorder(2, "stop")
    with pytest.raises(trainer.Interrupted, match="saved at step 2"):
        run(tmp_path, settings, first)
    assert [event[:2] for event in first.events] == [
        ("on_start", 0),
        ("on_log", 1),
        ("on_log", 2),
        ("on_checkpoint", 2),
        ("on_end", "preempted"),
    ]

    second = Recorder()
    with pytest.raises(ZeroDivisionError, match="mine"):
        run(tmp_path, settings, Recorder(3, "raise"), second)
    output = jobs.Output(tmp_path)
    assert (output.checkpoints().steps()[0], output.json("status.json")["state"]) == (3, "failed")
    assert second.told("on_end") == [("failed", {})]

    third = Recorder()
    scores = run(tmp_path, settings, third)
    recorders = (first, second, third)
    assert [line for each in recorders for _, line in each.told("on_log")] == output.lines()
    starts = [each.told("on_start")[0][1] for each in recorders]
    assert len({start.id for start in starts}) == 1
    assert (starts[2].step, starts[2].total_steps, starts[2].lines) == (3, 6, output.lines()[:3])
    assert starts[2].settings["Training.steps"] == "6"
    assert third.told("on_checkpoint") == [(4, 4), (6, 6)]
    assert third.told("on_evaluation") == [(6, output.json("eval.json"))]
    assert third.told("on_end") == [("finished", scores)]


def test_one_named_in_gin_can_finish_the_run_early(settings, tmp_path):
    named = [*jobs.bindings(settings), f"Run.output_dir={str(tmp_path)!r}"]
    own = ["Run.callbacks=[@Recorder]", "Recorder.at=2", "Recorder.action='finish'"]
    scores = trainer.run(trainer.load_config([], [*named, *own]))
    output = jobs.Output(tmp_path)
    assert output.column("step") == [1, 2] and output.json("status.json")["state"] == "finished"
    assert output.weights and scores == output.json("eval.json")
    assert trainer.load_config([output.path("config.gin")]).run.callbacks[0]().trigger == ("on_log", 2)
    assert trainer.run(trainer.load_config([], named)) == scores  # without them, it is still the same job


def test_what_fails_at_the_start_takes_no_step(settings, tmp_path):
    with pytest.raises(trainer.UserError, match="no instance of trainer.Callback"):
        run(tmp_path, settings, Recorder)
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, settings, Recorder(0, "raise", "on_start"))
    assert jobs.Output(tmp_path).json("status.json")["step"] == 0


@pytest.mark.slow
def test_a_failure_at_the_last_step_is_raised_after_the_export(settings, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, settings, Recorder(6, "raise"))
    assert jobs.Output(tmp_path).weights


def enter_own_folder():
    os.chdir(os.environ["OWN_FOLDER"])


@pytest.mark.slow
def test_two_workers_end_together_when_the_chiefs_callback_raises_or_finishes(settings, tmp_path):
    settings = settings | {"Training_steps": 20, "Checkpoints_every_steps": None}

    (tmp_path / "own.py").write_text(OWN_MODULE)

    def ends(action, step):
        own = ["import own", "Run.callbacks=[@Own()]", f"Own.step={step}", f"Own.action={action!r}"]
        flags = [f"--gin_param={each}" for each in own]
        ports = free_ports(2)
        hosts = [tf_config(ports, index) | {"OWN_FOLDER": str(tmp_path)} for index in (0, 1)]
        with fork_server() as forks:
            workers = [forks.start("run", settings, None, host, flags, enter_own_folder) for host in hosts]
            return [worker.wait() for worker in workers], [worker.output for worker in workers]

    codes, texts = ends("absent", 2)
    assert codes == [1, 75] and "AttributeError" in texts[0] and "saved at step 4" in texts[1]
    codes, texts = ends("finish", 6)
    assert codes == [0, 0], texts
    assert jobs.Output(tmp_path / "run").column("step") == list(range(1, 9))
