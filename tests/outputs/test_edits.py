"""What becomes of a user's changes when an output is written again. No model runs here."""

import contextlib
import json

import numpy as np
import pytest
import safetensors.numpy

from tests.outputs.test_manifest import contents, put
from tests.support import jobs
from trainer import UserError
from trainer.hub.files.shards import INDEX
from trainer.outputs import results, saved_model_versions
from trainer.outputs.workspace import workspace


def weights(value, dtype="float32"):
    return safetensors.numpy.save({"bias": np.full(4, value, dtype)})


def config_file(label="bad", adapters="first"):
    return json.dumps({"id2label": {"0": label}, "tf_trainer": {"adapters": adapters}}).encode()


FIRST = {
    "config.json": config_file(),
    "model.safetensors": weights(1),
    "generation_config.json": b'{"top_k": 5}',
    "chat_template.jinja": b"{{ user }}",
    "README.md": b"loss 0.9",
}
LATER = FIRST | {"model.safetensors": weights(2), "README.md": b"loss 0.4"}


def opened(folder, **settings):
    return workspace(jobs.config(settings, Run_output_dir=str(folder)), "export")


def export(folder, files, name="model", last="config.json"):
    with opened(folder) as space, space.publishing(name, last) as staged:
        put(staged, files)


@pytest.fixture
def run(tmp_path):
    export(tmp_path, FIRST)
    return tmp_path


def test_edits_outlast_any_number_of_exports(run):
    edited = {"config.json": config_file("neg"), "chat_template.jinja": b"{{ USER }}", "README.md": b"Mine"}
    put(run / "model", edited)
    with opened(run) as space:
        assert results.exports_are_intact(space)
    for files in (FIRST, LATER, LATER):
        export(run, files)
        assert contents(run / "model") == files | edited
    assert not (run / "backups").exists()


def test_an_edit_that_the_new_export_overrules_is_backed_up(run):
    edited = {"generation_config.json": b'{"top_k": 6}', "config.json": config_file("neg"), "new.json": b"1"}
    put(run / "model", edited)
    newer = {"generation_config.json": b'{"top_k": 7}', "new.json": b"2"}
    export(run, LATER | newer | {"config.json": config_file(adapters="second")})
    assert contents(run / "model").items() >= newer.items()
    assert json.loads((run / "model/config.json").read_text()) == json.loads(config_file("neg", "second"))
    assert contents(run / "backups/1/model") == edited


def test_converted_weights_leave_together_with_their_config(run):
    edited = {"config.json": config_file("half"), "model.safetensors": weights(1, "float16")}
    put(run / "model", edited)
    export(run, LATER)
    assert (contents(run / "model"), contents(run / "backups/1/model")) == (LATER, edited)


def test_a_users_single_file_does_not_hide_our_shards(tmp_path):
    sharded = {"config.json": config_file(), "model-1.safetensors": weights(1), INDEX: b"{}"}
    export(tmp_path, sharded)
    put(tmp_path / "model", {"model.safetensors": weights(1, "float16")})
    export(tmp_path, sharded)
    assert contents(tmp_path / "model") == sharded
    assert contents(tmp_path / "backups/1/model") == {"model.safetensors": weights(1, "float16")}


def test_weights_that_may_be_corrupt_or_edited_are_repaired_and_backed_up(run):
    put(run / "model", {"model.safetensors": weights(3)})
    with opened(run) as space:
        assert not results.exports_are_intact(space)
    export(run, FIRST)
    assert contents(run / "model") == FIRST
    assert contents(run / "backups/1/model") == {"model.safetensors": weights(3)}


def test_after_a_kill_the_old_export_does_not_pass_for_an_edit(run, monkeypatch):
    later = LATER | {"config.json": config_file(adapters="second")}
    with monkeypatch.context() as patches, contextlib.suppress(TypeError):
        patches.setattr("trainer.storage.local.replace_folder", None)
        export(run, later)
    assert contents(run / "model") == FIRST
    export(run, later)
    assert contents(run / "model") == later and not (run / "backups").exists()


@pytest.mark.parametrize("manifest", [None, b'{"format": 1, "wr'])
def test_no_edit_is_lost_with_the_manifest(run, manifest):
    (run / ".trainer-wrote.json").unlink()
    put(run, {".trainer-wrote.json": manifest} if manifest else {})
    put(run / "model", {"config.json": config_file("neg"), "README.md": b"Mine", "notes.txt": b"Mine"})
    export(run, LATER)
    assert contents(run / "model") == LATER | {"README.md": b"Mine", "notes.txt": b"Mine"}
    assert contents(run / "backups/1/model") == {"config.json": config_file("neg")}


def test_corrected_predictions_are_backed_up(tmp_path):
    def predict(text):
        with opened(tmp_path) as space, space.manifest.writing("predictions.jsonl") as staged:
            staged.write_text(text)

    predict("first")
    predict("second")
    put(tmp_path, {"predictions.jsonl": b"corrected"})
    predict("third")
    assert contents(tmp_path / "backups") == {"1/predictions.jsonl": b"corrected"}


def test_a_served_version_is_never_given_to_another_model(tmp_path):
    def serve(model, **settings):
        with opened(tmp_path, **settings) as space:
            name, is_current = saved_model_versions.choose_destination(space, model)
            if not is_current:
                with space.publishing(name, saved_model_versions.GRAPH) as staged:
                    put(staged, {saved_model_versions.GRAPH: model.encode()})
                    saved_model_versions.write_digest(staged, model)
        return int(name.removeprefix("saved_model/")), is_current

    assert [serve(model) for model in "aaba"] == [(1, False), (1, True), (2, False), (3, False)]
    assert serve("b", Export_version=2) == (2, True)
    with pytest.raises(UserError, match="saved_model/2 holds another model.*None or 4"):
        serve("c", Export_version=2)
    (tmp_path / "saved_model/3" / saved_model_versions.GRAPH).unlink()  # as when an upload is cut short
    assert serve("c") == (3, False)
    put(tmp_path, {"saved_model/10/saved_model.pb": b"another program's"})
    assert serve("c") == (11, False)
    graphs = [
        (tmp_path / f"saved_model/{version}" / saved_model_versions.GRAPH).read_text()
        for version in (1, 2, 3)
    ]
    assert graphs == ["a", "b", "c"]
