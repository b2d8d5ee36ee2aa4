"""The stopped runs of both releases, and of each checkpoint format, resume to their own losses."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import trainer
from tests.support import jobs
from trainer import UserError
from trainer.checkpoints import format as checkpoint_format
from trainer.jobs.held_out import decode_rows
from trainer.tokenization import truncation

PROMISES = Path(__file__).parent
FOLDERS = {"first": "release_1/runs", "second": "release_2", "format_2": "checkpoint_format_2"}
RUNS = {
    f"{release}/{stopped.parent.name}": stopped.parent
    for release, folder in FOLDERS.items()
    for stopped in sorted((PROMISES / folder).glob("*/stopped"))
}
NEEDS_A_SETTING = {"second/code_page": ["Data.encoding='cp1252'"]}
WITH_A_LONG_PROMPT = [
    f"second/{name}" for name in ("causal_lm", "adapter_and_teacher", "plain_prompts_to_a_chat_model")
]
CORRECTED = ["second/splits_in_folder", "second/splits_held_out"]


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Makes a copy of a run the working folder, since its paths are relative."""
    return lambda name: monkeypatch.chdir(shutil.copytree(RUNS[name], tmp_path / "run"))


def resume(*settings, **more):
    trainer.run(trainer.load_config(["stopped/config.gin"], settings), **more)
    return jobs.Output("stopped")


def assert_ends_as_unbroken(resumed):
    unbroken = jobs.Output(".").lines("unbroken.jsonl")
    assert resumed.losses == pytest.approx([line["loss"] for line in unbroken], abs=1e-5)
    assert resumed.column("grad_norm") == pytest.approx([line["grad_norm"] for line in unbroken], rel=1e-4)
    assert resumed.lines()[-1].get("eval_loss") == pytest.approx(unbroken[-1].get("eval_loss"), abs=1e-5)


def stored_files():
    return {path: path.read_bytes() for path in Path("stopped").rglob("*") if path.is_file()}


def keep_the_prompts_end(encoder, ids, parts, room, limit):
    """As both releases cut a long prompt. No setting brings that back, since it lost instructions."""
    return np.arange(len(ids)) >= len(ids) - room


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in RUNS if name not in CORRECTED])
def test_a_stopped_run_resumes_to_that_releases_unbroken_run(enter, name, monkeypatch, tmp_path):
    enter(name)
    if name in WITH_A_LONG_PROMPT:
        monkeypatch.setattr(truncation, "choose_tokens", keep_the_prompts_end)
        monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))
    resumed = resume(*NEEDS_A_SETTING.get(name, []))
    assert resumed.json("status.json")["resumed_from"] == 3
    assert_ends_as_unbroken(resumed)


@pytest.mark.slow
def test_the_pieces_of_two_workers_resume_on_three_replicas_under_zero_1(enter):
    enter("format_2/two_workers")
    resumed = resume("Hardware.cpu_replicas=3", "Hardware.sharding='optimizer'")
    assert resumed.json("status.json")["resumed_from"] == 3
    assert_ends_as_unbroken(resumed)


def test_a_run_is_stored_in_every_checkpoint_format():
    markers = PROMISES.rglob(checkpoint_format.MARKER)
    versions = {json.loads(marker.read_text())["format_version"] for marker in markers}
    assert versions == set(range(1, checkpoint_format.FORMAT_VERSION + 1))


class Stop(trainer.Callback):
    def on_log(self, line):
        self.stop()


@pytest.mark.slow
def test_a_run_is_upgraded_once_and_then_keeps_all_through_later_stops(enter, caplog, monkeypatch):
    enter("first/causal_lm")
    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
        patches.setattr(checkpoint_format, "replace_record", mock.Mock(side_effect=KeyboardInterrupt))
        resume()
    with pytest.raises(trainer.Interrupted):
        resume(callbacks=[Stop()])
    assert caplog.text.count("An earlier release") == 2
    Path("stopped/job.json").unlink()
    assert_ends_as_unbroken(resume())
    assert caplog.text.count("An earlier release") == 2


def test_a_setting_that_todays_rules_need_is_named_and_no_other_is_accepted(enter):
    enter("second/code_page")
    before = stored_files()
    with pytest.raises(UserError, match="Data.encoding"):
        resume()
    with pytest.raises(UserError, match="Data.skip_unlabelled was False and is now True") as refusal:
        resume("Data.encoding='cp1252'", "Data.skip_unlabelled=True")
    assert "Data.encoding" not in str(refusal.value)
    assert stored_files() == before


@pytest.mark.parametrize("change", ["Run.seed=1", "Data.text_column='context'", "Data.as_chat=True"])
def test_another_job_is_refused_before_anything_is_upgraded(enter, change):
    enter("first/causal_lm")
    before = stored_files()
    with pytest.raises(UserError, match=change.partition("=")[0] + " was"):
        resume(change)
    assert stored_files() == before


@pytest.mark.slow
def test_a_run_that_read_a_test_split_goes_on_without_it(enter):
    enter("second/splits_in_folder")
    resumed = resume()
    unbroken = jobs.Output(".").lines("unbroken.jsonl")
    assert resumed.column("learning_rate") == [line["learning_rate"] for line in unbroken]
    assert "20 rows" in Path("stopped/report.html").read_text()


@pytest.mark.slow
def test_such_a_run_keeps_the_rows_that_it_held_out_of_its_training_split(enter):
    enter("second/splits_held_out")
    held = decode_rows(resume().json("job.json")["schema"]["held_out"], 24)
    assert np.flatnonzero(held).tolist() == [1, 2, 9, 10, 13, 14, 15, 17]  # as that release drew them


def test_a_newer_format_is_refused(enter):
    enter("second/copies_held_out")
    job_file = Path("stopped/job.json")
    job_file.write_text(json.dumps(json.loads(job_file.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="newer trainer"):
        resume()
