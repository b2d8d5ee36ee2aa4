"""The MLflow callback, on a real local store."""

import shutil

import mlflow
import pytest

import trainer
from tests import jobs
from tests.callbacks.test_callbacks import Recorder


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
