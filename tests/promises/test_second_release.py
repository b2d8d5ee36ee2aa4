"""The second release's stopped runs resume to that release's own losses."""

import shutil
from pathlib import Path

import pytest

import trainer
from tests import jobs

RELEASE = Path(__file__).parent / "release_2"
TASKS = sorted(folder.name for folder in RELEASE.iterdir() if folder.is_dir())


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_a_stopped_run_resumes_to_that_releases_unbroken_run(task, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE / task, tmp_path / task))
    trainer.run(trainer.load_config(["stopped/config.gin"]))
    resumed = jobs.Output("stopped")
    assert resumed.json("status.json")["resumed_from"] == 3
    unbroken = jobs.Output(".").lines("unbroken.jsonl")
    assert resumed.losses == pytest.approx([line["loss"] for line in unbroken], abs=1e-5)
    assert resumed.column("grad_norm") == pytest.approx([line["grad_norm"] for line in unbroken], rel=1e-4)
