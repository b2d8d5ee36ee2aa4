"""The W&B callback, on the real library in its offline mode."""

import json

import pytest
import wandb
from wandb.proto import wandb_internal_pb2

import trainer
from tests.callbacks.test_callbacks import Recorder
from tests.support import jobs


def read_records(file):
    """wandb keeps a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    data = file.read_bytes()
    start = 7
    message = b""
    while start + 7 <= len(data):
        if -start % 2**15 in range(1, 7):
            start += -start % 2**15
        size = int.from_bytes(data[start + 4 : start + 6], "little")
        message += data[start + 7 : start + 7 + size]
        if data[start + 6] in (1, 4):  # the only piece, or the last
            yield wandb_internal_pb2.Record.FromString(message)
            message = b""
        start += 7 + size


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


@pytest.mark.slow
def test_a_stopped_and_resumed_job_is_one_run(zoo, tmp_path, monkeypatch):
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    settings = zoo.job(shallow=True, Data_eval=zoo.data(rows=7), Run_output_dir=str(tmp_path / "run"))
    with pytest.raises(trainer.Interrupted):
        trainer.run(jobs.config(settings), callbacks=[trainer.WandB("trial"), Recorder(2, "stop")])
    own = ["Run.callbacks=[@WandB]", "WandB.project='trial'"]
    scores = trainer.run(trainer.load_config([], [*jobs.bindings(settings), *own]))
    wandb.teardown()

    output = jobs.Output(tmp_path / "run")
    records = [
        each for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for each in read_records(file)
    ]
    runs = {(each.run.project, each.run.run_id) for each in records if each.HasField("run")}
    assert runs == {("trial", output.json("job.json")["id"])}
    history = [as_dict(each.history.item) for each in records if each.HasField("history")]
    assert [(line["_step"], line["loss"]) for line in history] == list(enumerate(output.losses, 1))
    config = as_dict(item for each in records for item in each.config.update)
    summary = as_dict(item for each in records for item in each.summary.update)
    assert (config["Optimizer.learning_rate"], summary["final_accuracy"]) == ("0.003", scores["accuracy"])


def test_a_failure_ends_nothing_and_shows_no_password(monkeypatch, caplog):
    def unreachable(**_):
        raise ConnectionError("https://me:invented@127.0.0.1 is down")

    monkeypatch.setattr(wandb, "init", unreachable)
    tracker = trainer.WandB()
    tracker.on_start(trainer.RunInfo("id", "run", 0, 3, {}, []))
    tracker.on_log({"step": 1, "loss": 1.0})
    tracker.on_end("finished", {})
    assert caplog.text.count("Logging to W&B failed") == 1 and "invented" not in caplog.text
