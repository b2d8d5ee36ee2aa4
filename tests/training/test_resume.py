"""Whatever stops a run, the same command ends in the unbroken run's result."""

import errno
import logging
import shutil
import signal
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.gcs import emulated_gcs
from tests.support.traps import Trap
from tests.support.unbroken import STEPS, assert_unbroken, job
from tests.support.zoo import write_jsonl
from trainer import Interrupted, TrainerError, UserError, storage
from trainer.checkpoints import writing


@pytest.fixture(scope="module")
def forks():
    with fork_server() as forks:
        yield forks


@pytest.fixture(scope="module")
def settings(zoo):
    return job(zoo)


@pytest.fixture(scope="module")
def unbroken(settings, tmp_path_factory):
    return jobs.run(tmp_path_factory.mktemp("unbroken"), settings)


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "run")


@pytest.fixture
def gcs(monkeypatch):
    monkeypatch.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.05)
    with emulated_gcs(lease_seconds=0.6) as gcs:
        yield gcs


def stop_after(step, folder, settings, **more):
    with pytest.MonkeyPatch.context() as patches, pytest.raises(Interrupted, match=f"saved at step {step}"):
        Trap("step", step, "SIGTERM").set(patches.setattr)
        jobs.run(folder, settings, **more)
    return jobs.Output(folder)


def status(folder, *names):
    return tuple(jobs.Output(folder).json("status.json")[name] for name in names)


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def cut_checkpoint(folder, step):
    (shard,) = Path(folder).glob(f"checkpoints/step-{step}/*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-100])


@pytest.mark.slow
def test_sigterm_and_ctrl_c_save_and_exit_with_75(forks, settings, unbroken, tmp_path):
    for step, name in ((3, "SIGINT"), (5, "SIGTERM")):
        forks.start(tmp_path, settings, Trap("step", step, name)).assert_ends(75, f"saved at step {step}")
        assert status(tmp_path, "state", "step") == ("preempted", step)
    rates = unbroken.column("learning_rate")
    assert unbroken.column("epoch")[4] > 1 and rates[5] > rates[4]
    jobs.run(tmp_path, settings)
    assert status(tmp_path, "resumed_from", "error") == (5, None)
    assert_unbroken(tmp_path, unbroken)


@pytest.mark.slow
def test_a_stop_between_log_points_loses_no_part_of_their_mean(settings, unbroken, tmp_path):
    sparse = settings | {"Training_log_every": 6, "Training_eval_every": 6}
    stop_after(5, tmp_path, sparse)
    assert status(tmp_path, "step") == (5,)
    output = jobs.run(tmp_path, sparse)
    assert output.column("step") == [6, STEPS]
    assert output.losses == pytest.approx([sum(unbroken.losses[:6]) / 6, sum(unbroken.losses[6:]) / 4])


@pytest.mark.slow
def test_a_killed_run_resumes_on_other_replicas(forks, settings, unbroken, tmp_path):
    killed = forks.start(tmp_path, settings, Trap("step", 8, "SIGKILL"), Checkpoints_every_steps=4)
    killed.assert_ends(-signal.SIGKILL)
    assert jobs.Output(tmp_path).column("step") == list(range(1, 8))
    jobs.run(tmp_path, settings, Hardware_cpu_replicas=2, Training_micro_batch_size=1, Data_pack=False)
    assert status(tmp_path, "resumed_from", "replicas") == (4, 2)
    assert_unbroken(tmp_path, unbroken, 1e-4)


@pytest.mark.slow
def test_a_run_with_every_file_on_gcs_is_watched_killed_and_resumed(forks, gcs, settings, unbroken):
    remote = {
        name: f"{gcs.url}/{Path(settings[name]).name}" for name in ("Model_name", "Data_train", "Data_eval")
    }
    for name, target in remote.items():
        source = Path(settings[name])
        for file in source.iterdir() if source.is_dir() else [source]:
            storage.write_bytes(target + str(file).removeprefix(str(source)), file.read_bytes())
    storage.write_bytes(f"{gcs.url}/job.gin", "\n".join(jobs.bindings(settings | remote)).encode())
    output, flags = jobs.Output(f"{gcs.url}/run"), [f"--gin_file={gcs.url}/job.gin"]

    frozen = forks.start(output.folder, {}, Trap("step", 6, "SIGSTOP"), flags=flags)
    frozen.wait_until(lambda: "sprung" in frozen.output)
    assert output.column("step")[:4] == [1, 2, 3, 4]
    assert status(output.folder, "state") == ("running",)
    assert storage.list_files(output.path("tensorboard"))
    frozen.signal(signal.SIGKILL)
    frozen.assert_ends(-signal.SIGKILL)

    forks.start(output.folder, {}, flags=flags, Hardware_cpu_replicas=2).assert_ends(0, "after step 4")
    assert_unbroken(output.folder, unbroken, 1e-4)
    assert not storage.exists(output.path(".lease"))


def test_saves_by_the_clock(settings, tmp_path):
    timed = {"Checkpoints_every_steps": None, "Checkpoints_keep": 9, "Training_steps": 3, "Data_eval": None}
    output = jobs.run(tmp_path, settings | timed, Checkpoints_every_minutes=1e-9)
    assert output.checkpoints().steps() == [3, 2, 1]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(settings, unbroken, finished, caplog):
    (finished / "status.json").unlink()
    cut_checkpoint(finished, STEPS)
    jobs.run(finished, settings)
    assert f"step-{STEPS} is damaged" in caplog.text
    assert status(finished, "resumed_from") == (STEPS - 2,)
    assert_unbroken(finished, unbroken)


def test_a_changed_job_is_refused_by_name(zoo, settings, finished):
    before = contents(finished)
    for change, words in [
        ({"Run_seed": 1}, "Run.seed was 0 and is now 1"),
        ({"Training_batch_size": 4}, "Training.batch_size was 8 and is now 4"),
        ({"Optimizer_learning_rate": 0.1}, "Optimizer.learning_rate was 0.003 and is now 0.1"),
        ({"Data_train": zoo.data(rows=22)}, "Data.train has other content"),
        ({"Model_name": zoo.model()}, "Model.name has other content"),
        ({"Training_steps": 9}, "reached step 10, past the 9"),
    ]:
        with pytest.raises(UserError, match=words):
            jobs.run(finished, settings | change)
        assert contents(finished) == before


def test_a_finished_job_changes_nothing(settings, finished, caplog):
    before = contents(finished)
    with caplog.at_level(logging.INFO, "trainer"):
        jobs.run(finished, settings, Training_log_every=3)
    assert "already finished" in caplog.text
    assert contents(finished) == before


def test_more_steps_extend_the_run(settings, unbroken, finished, caplog):
    output = jobs.run(finished, settings, Training_steps=13)
    assert "13 steps, not 10, so the learning-rate schedule changes" in caplog.text
    assert output.column("step") == list(range(1, 14))
    assert output.lines()[:STEPS] == unbroken.lines()
    assert (output.weights["classifier.weight"] != unbroken.weights["classifier.weight"]).any()


@pytest.fixture(scope="module")
def overfitting(zoo, settings, tmp_path_factory):
    """A job whose evaluation loss falls at first, then rises."""
    records = zoo.records("classification")
    for record, other in zip(records[:12], records[1:13], strict=True):
        record["label"] = other["label"]
    data = write_jsonl(tmp_path_factory.mktemp("overfitting") / "eval.jsonl", records)
    return settings | {
        "Data_eval": data,
        "Training_steps": 60,
        "Training_eval_every": 2,
        "Training_best_metric": "loss",
        "Training_patience": 3,
        "Optimizer_learning_rate": 0.01,
        "Optimizer_warmup": 0.1,
    }


@pytest.fixture(scope="module")
def stopped_early(overfitting, tmp_path_factory):
    return jobs.run(tmp_path_factory.mktemp("early"), overfitting)


def best_line(output):
    return min((line for line in output.lines() if "eval_loss" in line), key=lambda line: line["eval_loss"])


@pytest.mark.slow
def test_stops_early_and_exports_the_best(overfitting, stopped_early, tmp_path):
    best, last = best_line(stopped_early), stopped_early.column("step")[-1]
    assert 2 < best["step"] == last - 6 < 54
    assert stopped_early.checkpoints().steps() == [last, last - 2, best["step"]]
    assert stopped_early.json("eval.json")["loss"] == best["eval_loss"]
    exported = jobs.run(tmp_path, overfitting, "eval", Model_name=stopped_early.model)
    assert exported.json("eval.json")["loss"] == pytest.approx(best["eval_loss"], abs=1e-6)


@pytest.mark.slow
def test_the_best_and_the_patience_outlive_stops_and_damage(overfitting, stopped_early, tmp_path):
    best = best_line(stopped_early)["step"]
    stop_after(best, tmp_path, overfitting, Checkpoints_every_steps=1)
    # The checkpoint before the best one is of use only if the best of its own time was kept too.
    cut_checkpoint(tmp_path, best)
    stop_after(best + 3, tmp_path, overfitting)
    assert status(tmp_path, "resumed_from") == (best - 1,)
    jobs.run(tmp_path, overfitting)
    assert_unbroken(tmp_path, stopped_early)


@pytest.mark.slow
def test_more_steps_need_more_patience_after_an_early_stop(overfitting, stopped_early, tmp_path):
    folder = shutil.copytree(stopped_early.folder, tmp_path / "run")
    with pytest.raises(UserError, match="stopped early at step .* raise Training.patience"):
        jobs.run(folder, overfitting, Training_steps=80)


def test_a_damaged_best_is_trained_again(overfitting, stopped_early, tmp_path, caplog):
    folder, best = shutil.copytree(stopped_early.folder, tmp_path / "run"), best_line(stopped_early)["step"]
    (folder / "status.json").unlink()
    cut_checkpoint(folder, best)
    # Were the later checkpoints still there, they would now be whole again, and ahead of the metrics.
    assert stop_after(best, folder, overfitting).checkpoints().steps()[0] == best
    assert "It was the best one" in caplog.text


def test_a_failed_background_save_ends_the_run(settings, tmp_path, monkeypatch):
    write = writing.write_file

    def fail_at_step_4(path, pieces):
        if "/step-4/" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, pieces)

    monkeypatch.setattr(writing, "write_file", fail_at_step_4)
    with pytest.raises(TrainerError, match="step-4 failed.*No space left"):
        jobs.run(tmp_path, settings, Data_eval=None)
    state, error = status(tmp_path, "state", "error")
    assert state == "failed" and "No space left" in error
    assert jobs.Output(tmp_path).checkpoints().steps() == [2]


@pytest.mark.slow
def test_running_out_of_memory_goes_on_with_fewer_rows(settings, unbroken, tmp_path, monkeypatch, caplog):
    def exhaust(_):
        raise tf.errors.ResourceExhaustedError(None, None, "OOM when allocating a tensor")

    monkeypatch.setattr(Trap, "spring", exhaust)
    Trap("step", 2, "").set(monkeypatch.setattr)
    jobs.run(tmp_path, settings)
    assert "ran out of memory" in caplog.text
    assert_unbroken(tmp_path, unbroken, 1e-4)


def test_a_second_run_on_a_live_folder_is_refused(settings, finished):
    with storage.RunFolder(str(finished)):
        before = contents(finished)
        with pytest.raises(UserError, match="Another run is writing"):
            jobs.run(finished, settings, Training_steps=13)
    assert contents(finished) == before


def test_an_unwritable_folder_is_refused_before_any_work(gcs, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.commands.train.training_job", lambda *_: pytest.fail("The job was started."))
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write to the output folder"):
        jobs.run(tmp_path / "file" / "run", settings)
    gcs.inject = lambda request: 403 if request.method == "POST" else None
    with pytest.raises(UserError, match="Permission denied"):
        jobs.run(f"{gcs.url}/run", settings)
