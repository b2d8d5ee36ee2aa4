"""What people pass on holds no secret, and an export no local path."""

import json
import shutil
import stat

import gin
import pytest

import trainer
from tests.outputs.test_manifest import contents
from tests.support import jobs
from trainer.hub.local_paths import is_hub_id

SECRETS = ["first-invented-1", "second-invented-2"]


@gin.configurable
class Notifier(trainer.Callback):
    def __init__(self, options):
        self.options = options

    def on_start(self, run):
        assert "invented" not in str(run.settings)

    def on_log(self, line):
        if line["step"] == 1:
            raise SystemExit(f"Nobody knows {self.options['login']['token']}")


@gin.configurable
def fetcher(api_key=None):
    return api_key


def holding(folder, text):
    return {name for name, data in contents(folder).items() if text.encode() in data}


@pytest.mark.slow
def test_a_run_with_secrets_and_private_folders(zoo, tmp_path, caplog):
    private = tmp_path / "confidential"
    settings = zoo.job("preference", shallow=True, Training_steps=2, Model_lora_rank=2, Data_eval_share=0.3)
    base = shutil.copytree(settings["Model_name"], private / "confidential-base")
    for name, key in (("config.json", "_name_or_path"), ("tokenizer_config.json", "sp_model_file")):
        stored = json.loads((base / name).read_text())
        (base / name).write_text(json.dumps(stored | {key: str(base), "part": {"_name_or_path": str(base)}}))
    settings |= {"Model_name": str(base), "Data_train": str(shutil.copy(settings["Data_train"], private))}
    run = tmp_path / "run"

    def config(secret):
        own = ["Run.callbacks=[@Notifier]", f"Notifier.options={{'login': {{'token': {secret!r}}}}}"]
        bindings = jobs.bindings(settings | {"Run_output_dir": str(run), "fetcher_api_key": secret * 2})
        return trainer.load_config([], [*bindings, *own])

    with pytest.raises(SystemExit):
        trainer.run(config(SECRETS[0]))
    output = jobs.Output(run)
    assert output.checkpoints().steps() == [1]
    assert output.json("status.json")["error"] == "Nobody knows ***" and "invented" not in caplog.text
    assert holding(run, "invented") == {"config.gin"}

    trainer.run(config(SECRETS[1]))
    assert output.json("status.json")["resumed_from"] == 1
    assert holding(run, "invented") == {"config.gin"}
    assert stat.S_IMODE((run / "config.gin").stat().st_mode) == 0o600
    assert trainer.load_config([output.path("config.gin")]).run.callbacks[0]().options == {
        "login": {"token": SECRETS[1]}
    }

    for text in ("confidential", str(tmp_path)):
        assert holding(run / "model", text) == set()
        assert holding(run / "adapter", text) == {"adapter_config.json"}
    assert "preference-21.jsonl" in (run / "model/README.md").read_text()

    moved = shutil.copytree(run / "model", tmp_path / "uploaded")
    with pytest.raises(trainer.UserError, match="Set Preference.reference"):
        jobs.run(
            tmp_path / "scored", settings, "eval", Model_name=str(moved), Data_eval=settings["Data_train"]
        )


@pytest.mark.parametrize(
    "name", ["/models/bert", "./bert", "~/bert", "gs://bucket/model", "run/model", "a/b/c"]
)
def test_a_folder_is_no_hub_id(name, tmp_path, monkeypatch):
    (tmp_path / "run/model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert not is_hub_id(name) and is_hub_id("org/base")
