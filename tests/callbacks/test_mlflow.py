"""The MLflow callback, on a real local store."""

import shutil

import mlflow
import pytest

import trainer
from tests.callbacks.test_callbacks import Recorder
from tests.support import jobs


@pytest.mark.slow
def test_a_stopped_and_resumed_job_is_one_run(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/store.db"
    settings = zoo.job(shallow=True, Data_eval=zoo.data(rows=7), Training_steps=6, Checkpoints_every_steps=2)
    config = jobs.config(settings, Run_output_dir=str(tmp_path / "first"))
    with pytest.raises(trainer.Interrupted):
        trainer.run(config, callbacks=[trainer.MLflow(uri, "trial"), Recorder(3, "stop")])
    client = mlflow.MlflowClient(uri)
    experiment = client.get_experiment_by_name("trial").experiment_id
    assert [run.info.status for run in client.search_runs([experiment])] == ["KILLED"]

    # As after a kill, step 3 has been logged but must be taken again. The folder has moved too.
    moved = shutil.move(tmp_path / "first", tmp_path / "moved")
    shutil.rmtree(moved / "checkpoints" / "step-3")
    own = ["Run.callbacks=[@MLflow]", f"MLflow.tracking_uri={uri!r}", "MLflow.experiment='trial'"]
    scores = trainer.run(
        trainer.load_config([], [*jobs.bindings(settings | {"Run_output_dir": str(moved)}), *own])
    )
    (run,) = client.search_runs([experiment])
    assert (run.info.status, run.info.run_name) == ("FINISHED", "first")
    assert run.data.params["Optimizer.learning_rate"] == "0.003"
    assert "moved" in run.data.tags["resumed_with.Run.output_dir"]
    history = client.get_metric_history(run.info.run_id, "loss")
    assert [(point.step, point.value) for point in history] == list(enumerate(jobs.Output(moved).losses, 1))
    assert run.data.metrics["eval_accuracy"] == run.data.metrics["final_accuracy"] == scores["accuracy"]

    trainer.run(
        jobs.config(settings, Run_output_dir=str(tmp_path / "first")),
        callbacks=[trainer.MLflow(uri, "trial")],
    )
    assert len(client.search_runs([experiment])) == 2


@pytest.mark.slow
def test_odd_names_a_deleted_run_and_an_outage_end_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    uri = f"sqlite:///{tmp_path}/store.db"
    client = mlflow.MlflowClient(uri)
    experiment = client.create_experiment("chosen")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)
    lines = [{"step": step, "epoch": step, "recall@5": step / 10, "../f1 (é)": 1} for step in (1, 2, 3)]

    def unreachable(*_, **__):
        raise ConnectionError("https://me:invented@127.0.0.1 is down")

    tracker = trainer.MLflow(uri)
    with monkeypatch.context() as patches:
        patches.setattr(mlflow.MlflowClient, "search_runs", unreachable)
        tracker.on_start(trainer.RunInfo("id", "run", 0, 3, {"Run.seed": "0"}, []))
        tracker.on_log(lines[0])
    assert caplog.text.count("Logging to MLflow failed") == 1 and "invented" not in caplog.text
    tracker.on_end("preempted", {})
    client.delete_run(tracker.run_id)
    tracker.on_log(lines[1])
    tracker.on_log(lines[2])
    tracker.on_end("finished", {"ndcg@10": 0.5})
    (run,) = client.search_runs([experiment])
    history = client.get_metric_history(run.info.run_id, "recall_at_5")
    assert [(point.step, point.value) for point in history] == [(1, 0.1), (2, 0.2), (3, 0.3)]
    assert (run.info.status, run.data.metrics["final_ndcg_at_10"]) == ("FINISHED", 0.5)
