"""A ~ in a path, a full disk, a folder that is taken, a closed output and an absurd number."""

import errno
import functools
import os
import resource
import shutil
import sys

import pytest

import trainer
from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.traps import Trap
from trainer import UserError
from trainer.monitoring import console


@pytest.fixture(scope="module")
def forks():
    with fork_server() as forks:
        yield forks


@pytest.fixture(scope="module")
def settings(zoo):
    data = zoo.data(rows=7)
    return zoo.job(shallow=True, Data_eval=data, Data_predict=data, Training_steps=2)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder is another, and empty."""
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "work")
    return tmp_path / "home"


def test_a_tilde_is_the_home_folder_in_every_path(settings, home):
    shutil.copytree(settings["Model_name"], home / "base")
    shutil.copy(settings["Data_train"], home / "rows.jsonl")
    paths = {"Run_output_dir": "~/run", "Model_name": "~/base", "Data_train": "~/rows.jsonl"}
    (home / "base.gin").write_text("\n".join(jobs.bindings(settings | paths)))
    (home / "job.gin").write_text("include '~/base.gin'")
    for mode in ("plan", "train"):
        trainer.run(trainer.load_config(["~/job.gin"]), mode)
    assert {"plan.json", "model", "checkpoints"} <= set(os.listdir(home / "run"))
    assert os.listdir() == []


@pytest.mark.slow
def test_a_run_that_began_in_a_folder_named_tilde_resumes_there(settings, home, caplog):
    began = jobs.run("./~/run", settings)
    jobs.run("~/run", settings, Training_steps=3)
    assert began.json("status.json")["resumed_from"] == 2
    assert f"Move it to {home / 'run'}" in caplog.text
    assert not (home / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trap", "named"),
    [
        (Trap("step", 1, 0), "metrics.jsonl"),
        (Trap("save", 1, 2000), "checkpoints/step-2"),
        (Trap("export", 1, 2000), "model"),
    ],
)
def test_a_full_disk_is_reported_with_the_path(forks, settings, tmp_path, trap, named):
    process = forks.start(tmp_path, settings, trap)
    process.assert_ends(1, os.strerror(errno.EFBIG))
    assert str(tmp_path / named) in process.output.splitlines()[-1]
    state = jobs.Output(tmp_path).json("status.json")["state"]
    assert state == ("failed" if trap.action else "running")  # with no byte to spare, the old one is whole


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "named"), [("predict", "predictions.jsonl"), ("eval", "eval.json"), ("export", "saved_model/1")]
)
def test_other_modes_name_the_path_too(forks, settings, tmp_path, mode, named):
    process = forks.start(tmp_path, settings, first=fill_the_disk_once_the_model_is_loaded, mode=mode)
    process.assert_ends(1, os.strerror(errno.EFBIG))
    assert str(tmp_path / named) in process.output.splitlines()[-1]


def when_full(action, *arguments):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    return action(*arguments)


def fill_the_disk_once_the_model_is_loaded():
    from trainer.commands import export, inference

    export.ServedModel = functools.partial(when_full, export.ServedModel)
    inference.console.Progress = functools.partial(when_full, console.Progress)


def fill_the_disk_before_tokenising():
    from trainer.data import cache

    cache.write_examples = functools.partial(when_full, cache.write_examples)


@pytest.mark.slow
def test_a_full_cache_is_named(forks, settings, tmp_path):
    cache = {"TRAINER_CACHE": str(tmp_path / "cache")}
    process = forks.start(tmp_path / "run", settings, None, cache, first=fill_the_disk_before_tokenising)
    process.assert_ends(2, os.strerror(errno.EFBIG))
    assert str(tmp_path / "cache") in process.output.splitlines()[-1]


@pytest.mark.slow
def test_another_programs_checkpoint_gives_exit_code_2(forks, settings, tmp_path):
    theirs = tmp_path / "checkpoints/step-100/weights.pt"
    theirs.parent.mkdir(parents=True)
    theirs.write_text("theirs")
    forks.start(tmp_path, settings).assert_ends(2, "checkpoints/step-100/")
    assert os.listdir(tmp_path) == ["checkpoints"] and theirs.read_text() == "theirs"


def lose_the_readers():
    reading, writing = os.pipe()
    os.close(reading)
    os.dup2(writing, 1)
    os.dup2(writing, 2)


def print_to_a_full_disk():
    os.dup2(os.open("/dev/full", os.O_WRONLY), 1)


def start_with_no_output():
    os.close(1)
    sys.stdout = None


@pytest.mark.slow
@pytest.mark.parametrize("mishap", [lose_the_readers, print_to_a_full_disk, start_with_no_output])
def test_a_run_goes_on_without_its_standard_output(forks, settings, tmp_path, mishap):
    forks.start(tmp_path, settings, first=mishap).assert_ends(0)
    output = jobs.Output(tmp_path)
    assert output.json("status.json")["state"] == "finished" and output.column("step") == [1, 2]
    assert (tmp_path / ".lock").read_bytes() == b""


@pytest.mark.slow
def test_a_refusal_keeps_its_exit_code_with_no_one_to_read_it(forks, settings, tmp_path):
    forks.start(tmp_path, settings, first=lose_the_readers, Data_train="absent.csv").assert_ends(2)


@pytest.mark.slow
def test_1e18_epochs_exit_with_2(forks, settings, tmp_path):
    process = forks.start(tmp_path / "run", settings, Training_steps=None, Training_epochs=1e18)
    process.assert_ends(2, "Training.epochs is 1e+18, but must be")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", trainer.Config().parameters())
def test_no_setting_takes_a_number_that_no_machine_can_hold(name):
    for value in (10**400, -(10**400), 1e300):
        with pytest.raises(UserError, match=name):
            trainer.load_config([], [f"{name}={value}"])


@pytest.mark.parametrize(
    "name",
    [
        *("Training.steps", "Model.head_hidden_size", "Model.lora_rank", "Hardware.cpu_replicas"),
        *("Generation.max_new_tokens", "Generation.min_new_tokens"),
        *("Generation.beams", "Generation.no_repeat_ngram_size"),
    ],
)
def test_a_size_that_no_tensor_can_have_is_refused(name):
    with pytest.raises(UserError, match=name):
        trainer.load_config([], [f"{name}={10**18}"])


def test_the_time_left_of_an_endless_run_is_shown(caplog):
    with caplog.at_level("INFO", "trainer"), console.Progress("Training", 0, 10**22) as progress:
        progress.advance(1)
        progress.show(
            {"step": 2, "loss": 1.0, "tokens_per_second": 1, "learning_rate": 0.1, "grad_norm": 1.0}
        )
    assert "over a year left" in caplog.text
