"""The program as a user meets it: what it prints, what it leaves, and how it exits."""

import ast
import os
import pty
import re
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import jobs
from trainer.commands.find_lr import suggest_rate


def finished(arguments, **options):
    return subprocess.run(arguments, capture_output=True, text=True, **{"cwd": jobs.ROOT} | options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Nothing to run"),
        (["--gin_fil=x"], "Did you mean: gin_file"),
        (["--gin_file=gin/quickstart.gin", "--gin_param=Data.trian='x'"], "Did you mean Data.train"),
        (["--gin_file=gin/quickstart.gin", "--mode=evl"], "Did you mean eval"),
        (["--gin_file=gin/tasks/tagging.gin"], "Model.name is not set"),
    ],
)
def test_a_mistake_exits_with_2_in_a_few_plain_lines(flags, message):
    result = finished([sys.executable, "-m", "trainer", *flags])
    assert result.returncode == 2 and message in result.stderr and len(result.stderr.splitlines()) <= 3


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar_and_labels_cannot_steer_it(zoo, tmp_path):
    (tmp_path / "train.csv").write_text("text,label\nw1,[bold]a\nw2,\x1b[2Jb\nw3,[bold]a\n")
    settings = zoo.job(Data_train=str(tmp_path / "train.csv"), Model_trainable_layers=0)
    reader, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TF_USE_LEGACY_KERAS": "1", "COLUMNS": "200"}
    arguments = jobs.command(tmp_path / "run", settings)
    with subprocess.Popen(
        arguments, stdout=terminal, stderr=terminal, env=environment, cwd=jobs.ROOT
    ) as process:
        os.close(terminal)
        shown = b""
        with pytest.raises(OSError):  # the terminal closes when the program ends
            while chunk := os.read(reader, 4096):
                shown += chunk
    assert process.returncode == 0
    assert b"5/5" in shown and b"left" in shown and b"step 1/5" not in shown
    assert b"[bold]a" in shown and b"\x1b[2J" not in shown


def test_a_run_leaves_its_files(zoo, tmp_path):
    output = jobs.run(tmp_path, zoo.job(Data_eval=zoo.data(rows=7), Run_profile_steps=[2, 3]))
    assert (
        output.json("status.json").items()
        >= {
            "state": "finished",
            "step": 5,
            "error": None,
            "resumed_from": None,
            "strategy": "one_device",
            "replicas": 1,
            "precision": "float32",
            "packed": True,
            "recompute": False,
        }.items()
    )
    for line in output.lines():
        assert (
            line["tokens_per_second"] > 0 and line["model_tflops"] > 0 and 0 <= line["input_wait_share"] < 1
        )
    events = EventAccumulator(output.path("tensorboard")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(output.losses)
    assert [event.step for event in events.Scalars("eval_accuracy")] == [3, 5]
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert "accuracy" in (tmp_path / "model/README.md").read_text()


def test_model_flops_equal_pytorchs_count(zoo):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from tests.support import reference
    from trainer.planning.flops import FlopCounter

    settings = zoo.job("tagging")
    session, model = (
        jobs.session(settings),
        reference.load(settings["Model_name"], "tagging", attn_implementation="eager"),
    )
    examples = session.loader.examples(1)
    with FlopCounterMode(display=False) as counter:
        for example in examples.one_by_one():
            model.bert(torch.tensor(example["tokens/ids"][None])).last_hidden_state.sum().backward()
    assert FlopCounter(session.model)(examples) == counter.get_total_flops()


@pytest.mark.slow
def test_find_lr_suggests_a_rate_that_trains(zoo, tmp_path):
    settings = zoo.job(rows=90, Training_batch_size=16)
    found = jobs.run(tmp_path / "find", settings, "find_lr").json("find_lr.json")
    assert "<svg" in (tmp_path / "find/find_lr.svg").read_text() and not (tmp_path / "find/model").exists()
    losses = jobs.run(
        tmp_path / "run", settings, Optimizer_learning_rate=found["learning_rate"], Training_steps=100
    ).losses
    assert np.mean(losses[-10:]) < 0.7 * np.mean(losses[:10])
    assert suggest_rate([1e-4, 1e-3, 1e-2, 1e-1], [1.0, 0.8, 0.5, 3.0]) == pytest.approx(1e-3)


@pytest.fixture
def from_wheel(tmp_path):
    """The options that run a command outside the checkout, on a wheel that holds every file."""
    source = tmp_path / "source"
    finished(
        ["cp", "-r", "trainer", "gin", "pyproject.toml", "README.md", source.mkdir() or source], check=True
    )
    finished([sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
        shipped = {name.replace("trainer/gin_files", "gin") for name in wheel.namelist()}
    wanted = [
        path
        for pattern in ("*.py", "*.gin", "*.csv", "*.jinja")
        for part in ("trainer", "gin")
        for path in (jobs.ROOT / part).rglob(pattern)
    ]
    assert {str(path.relative_to(jobs.ROOT)) for path in wanted} <= shipped
    return {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "installed")}}


@pytest.mark.slow
def test_the_readmes_python_example_runs_as_written_from_a_wheel(from_wheel):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (jobs.ROOT / "README.md").read_text())
    assert len(ast.parse(example).body) == 3
    result = finished([sys.executable, "-c", example + "print(trainer.__file__)"], **from_wheel)
    assert result.returncode == 0, result.stderr
    printed, package = result.stdout.splitlines()
    assert ast.literal_eval(printed)["label"] == "delivery"
    assert "installed/trainer" in package


@pytest.mark.slow
def test_the_quick_start_learns_from_a_wheel_outside_the_checkout(from_wheel, tmp_path):
    arguments = [sys.executable, "-m", "trainer", "--gin_file=gin/quickstart.gin"]
    result = finished(arguments, **from_wheel)
    assert (result.returncode, result.stderr) == (0, "")
    for said in (
        "installed/trainer/gin_files",
        "1 x CPU",
        "float32",
        "4,386,436 parameters",
        "real tokens",
        "step 25/150",
    ):
        assert said in result.stdout
    assert jobs.Output(tmp_path / "runs/quickstart").json("eval.json")["accuracy"] > 0.75
