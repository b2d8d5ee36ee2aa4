"""We touch only what we wrote, in every mode, on a disk and on gs://."""

import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import safetensors.numpy

import trainer
from tests.support import jobs
from tests.support.gcs import emulated_gcs
from trainer import UserError, storage
from trainer.api import MODES
from trainer.migrations.outputs import rebuild_manifest
from trainer.outputs import manifest
from trainer.outputs.edits import Changes, compare_export
from trainer.outputs.manifest import Manifest
from trainer.storage import output_names as outputs

THEIR_FILES = {
    "checkpoints/step-100/weights.pt": "checkpoints/step-100/",
    "checkpoints/step-100/checkpoint.json": "checkpoints/step-100/",
    "tensorboard/train/events.out.tfevents.1700000000.host.1.0": "tensorboard/train/events.out",
    "model/config.json": "model/",
    "saved_model/1/saved_model.pb": "saved_model/1/",
}
THEIRS = b'{"step": 100, "state": "done", "loss": 0.5}\n'


@pytest.fixture(scope="module")
def gcs():
    with pytest.MonkeyPatch.context() as patches, emulated_gcs(lease_seconds=0.6) as gcs:
        patches.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.01)
        yield gcs


@pytest.fixture(params=["local", "gcs"])
def folder(request, tmp_path):
    if request.param == "local":
        return str(tmp_path / "run")
    return f"{request.getfixturevalue('gcs').url}/{tmp_path.name}"


@pytest.fixture(scope="module")
def settings(zoo):
    data = zoo.data(rows=7)
    return zoo.job(shallow=True, Data_eval=data, Data_predict=data, Training_steps=2, Checkpoints_keep=1)


@pytest.fixture(scope="module")
def trained(settings, tmp_path_factory):
    mask = os.umask(0o027)
    try:
        return Path(jobs.run(tmp_path_factory.mktemp("trained"), settings).folder)
    finally:
        os.umask(mask)


@pytest.fixture(scope="module")
def every_mode(settings, trained, tmp_path_factory):
    folder = shutil.copytree(trained, tmp_path_factory.mktemp("every") / "run")
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("trainer.commands.find_lr.STEPS", 10)
        for mode in MODES[1:]:
            jobs.run(folder, settings, mode)
    return folder


def put(folder, files):
    for name, data in files.items():
        storage.write_bytes(storage.join(str(folder), name), data)


def contents(folder):
    folder = str(folder)
    return {name: storage.read_bytes(storage.join(folder, name)) for name in storage.list_files(folder)}


def as_released(files):
    return {
        name: data for name, data in files.items() if name not in (outputs.MANIFEST, outputs.TRAINING_SCORES)
    }


def look(folder, settings, mode):
    Manifest(jobs.config(settings, Run_output_dir=str(folder))).refuse_for_mode(mode)


def test_another_programs_folder_is_refused_by_name_and_unchanged(folder, settings):
    names = THEIR_FILES | {name: name for name in outputs.NAMES if name not in outputs.FOLDERS}
    put(folder, dict.fromkeys(names, THEIRS))
    otherwise_wrong = {"Data_train": "absent.csv", "Model_name": "absent"}
    for mode, wrong in [*((mode, {}) for mode in MODES), ("train", otherwise_wrong)]:
        with pytest.raises(UserError, match="did not write") as refusal:
            jobs.run(folder, settings | wrong, mode)
        assert all(shown in str(refusal.value) for shown in names.values())
    assert contents(folder) == dict.fromkeys(names, THEIRS)


@pytest.mark.slow
def test_each_file_that_we_write_is_refused_alone_when_it_is_not_ours(settings, every_mode, tmp_path):
    names = [*contents(every_mode), "model", "checkpoints", "saved_model", "config.gin/inside"]
    for number, name in enumerate(names):
        put(tmp_path / str(number), {name: THEIRS})
        with pytest.raises(UserError, match=name.partition("/")[0]):
            look(tmp_path / str(number), settings, "train")


@pytest.mark.slow
def test_every_modes_files_are_known_again_with_or_without_the_manifest(folder, settings, every_mode):
    for files in (as_released(contents(every_mode)), contents(every_mode)):
        put(folder, files)
        for mode in MODES:
            look(folder, settings, mode)
    assert contents(folder) == contents(every_mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    "left",
    [
        [".lock"],
        [".lock", "config.gin"],
        [".lock", "plan.json"],
        ["config.gin", "status.json", "predictions.jsonl", "saved_model/", "eval.json", "report.html"],
        ["config.gin", "job.json", "metrics.jsonl", "tensorboard/", "checkpoints/step-2/arrays"],
        ["checkpoints/"],
    ],
)
@pytest.mark.slow
def test_what_a_killed_job_of_the_first_release_left_is_ours(settings, every_mode, tmp_path, left):
    files = {name: data for name, data in contents(every_mode).items() if name.startswith(tuple(left))}
    put(tmp_path, files)
    look(tmp_path, settings, "train")
    put(tmp_path, {"metrics.jsonl": THEIRS})
    with pytest.raises(UserError, match="uses: metrics.jsonl. They"):
        look(tmp_path, settings, "train")


@pytest.mark.slow
def test_hidden_leftovers_and_a_copied_config_vouch_for_nothing(settings, every_mode, tmp_path):
    ours = contents(every_mode)
    put(
        tmp_path / "emptied",
        {outputs.MANIFEST: ours[outputs.MANIFEST], ".lock": b"", "predictions.jsonl": THEIRS},
    )
    put(tmp_path / "copied", {"config.gin": ours["config.gin"]})
    for name, foreign in (("emptied", "predictions.jsonl"), ("copied", "config.gin")):
        with pytest.raises(UserError, match=foreign):
            look(tmp_path / name, settings, "predict")


def test_in_our_folder_a_foreign_file_stops_only_the_mode_that_would_replace_it(settings, trained, tmp_path):
    put(tmp_path, contents(trained) | {"predictions.jsonl": THEIRS})
    before = contents(tmp_path)
    jobs.run(tmp_path, settings)
    with pytest.raises(UserError, match="predictions.jsonl"):
        jobs.run(tmp_path, settings, "predict")
    assert contents(tmp_path) == before


def test_the_manifest_alone_knows_a_runs_files(settings, trained, monkeypatch):
    monkeypatch.setattr(manifest.migration, "rebuild_manifest", lambda *_: pytest.fail("It was rebuilt."))
    for mode in MODES:
        look(trained, settings, mode)


@pytest.mark.parametrize("name", ["config.gin", "eval.json", "report.html", "metrics.jsonl", "status.json"])
def test_a_file_in_the_place_of_a_listed_one_is_foreign(settings, trained, tmp_path, name):
    put(tmp_path, contents(trained) | {name: THEIRS})
    with pytest.raises(UserError, match=f"uses: {name}. They"):
        look(tmp_path, settings, "train")


def test_a_file_that_appears_during_the_job_is_not_replaced(settings, tmp_path, monkeypatch):
    theirs = {"predictions.jsonl": THEIRS}
    monkeypatch.setattr("trainer.monitoring.console.show_summary", lambda _: put(tmp_path, theirs))
    with pytest.raises(UserError, match="predictions.jsonl"):
        jobs.run(tmp_path, settings, "predict")
    assert contents(tmp_path).items() >= theirs.items()


def test_other_names_stay_usable_and_a_failure_is_recorded(folder, settings):
    theirs = {"notes.txt": THEIRS, "data/train.csv": THEIRS, "saved_model/2/saved_model.pb": THEIRS}
    put(folder, theirs)
    with pytest.raises(UserError, match="absent.csv"):
        jobs.run(folder, settings, Data_train="absent.csv")
    status = jobs.Output(folder).json("status.json")
    assert status["state"] == "failed" and "absent.csv" in status["error"]
    assert len(jobs.run(folder, settings, "predict").predictions) == 7
    assert contents(folder).items() >= theirs.items()


@pytest.mark.slow
def test_a_longer_run_removes_and_cuts_only_its_own(folder, settings, trained):
    names = [
        "checkpoints/step-1/weights.pt",
        "checkpoints/step-2/notes.txt",
        "checkpoints/step-100/checkpoint.json",
        "tensorboard/events.out.tfevents.1700000000.host.1.0",
        "model/onnx/model.onnx",
    ]
    theirs = dict.fromkeys(names, THEIRS)
    theirs["model/README.md"] = b"My own card"
    theirs["model/config.json"] = contents(trained)["model/config.json"].replace(b'"red"', b'"tan"')
    put(folder, contents(trained) | theirs)
    output = jobs.run(folder, settings, Training_steps=3)
    assert output.json("status.json")["resumed_from"] == 2
    assert contents(folder).items() >= theirs.items()
    assert storage.list_names(output.path("checkpoints/step-2")) == ["notes.txt"]
    assert "tan" in output.json("model/config.json")["label2id"]
    assert output.json(outputs.TRAINING_SCORES) == output.json("eval.json")


@pytest.mark.parametrize("release", ["this", "first"])
def test_another_evaluation_leaves_trainings_scores(zoo, settings, trained, tmp_path, release):
    files = contents(trained)
    put(tmp_path, as_released(files) if release == "first" else files)
    for rows in (5, 6):
        output = jobs.run(tmp_path, settings, "eval", Data_eval=zoo.data(rows=rows))
        assert output.json("eval.json")["examples"] == rows
        assert output.json(outputs.TRAINING_SCORES) == json.loads(files["eval.json"])
    assert trainer.run(jobs.config(settings, Run_output_dir=str(tmp_path)))["examples"] == 7


def test_every_file_is_as_readable_as_the_umask_allows(trained):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in trained.rglob("*")}
    assert modes == {(False, 0o640), (True, 0o750)}


def recorded_model(folder):
    return manifest.read_manifest(str(folder))[1]["model"]


def flipped(data):
    return data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]


def halved(data):
    return data[: len(data) // 2]


def test_a_truncated_export_is_made_again_and_an_edited_card_stays(folder, settings, trained, caplog):
    files = contents(trained) | {"model/README.md": b"My own card"}
    put(folder, files | {"model/model.safetensors": halved(files["model/model.safetensors"])})
    output = jobs.run(folder, settings)
    assert "missing or damaged: model.safetensors" in caplog.text
    assert contents(output.model) == contents(trained / "model") | {"README.md": b"My own card"}
    assert output.lines() == jobs.Output(trained).lines()


@pytest.mark.parametrize("damage", [halved, lambda data: b""])
def test_a_file_that_is_cut_short_is_noticed_with_or_without_the_manifest(trained, tmp_path, damage):
    whole, written = contents(trained / "model"), recorded_model(trained)
    shutil.copy(trained / "job.json", tmp_path)
    for name in whole.keys() - {"README.md"}:
        put(tmp_path / "model", whole | {name: damage(whole[name])})
        rebuilt = rebuild_manifest(str(tmp_path), ["job.json", "model"], None)[1]["model"]
        for files in (written, rebuilt) if name.endswith((".json", ".safetensors")) else [written]:
            assert compare_export(str(tmp_path / "model"), files) == Changes(damaged=[name])


def test_a_flipped_bit_in_the_weights_is_damage(trained, tmp_path):
    whole, written = contents(trained / "model"), recorded_model(trained)
    put(tmp_path, whole | {"model.safetensors": flipped(whole["model.safetensors"])})
    assert compare_export(str(tmp_path), written) == Changes(damaged=["model.safetensors"])


def test_a_model_that_was_saved_again_by_its_user_is_no_damage(trained, tmp_path):
    whole, written = contents(trained / "model"), recorded_model(trained)
    config = json.dumps(json.loads(whole["config.json"]) | {"note": "tuned"}).encode()
    put(tmp_path, whole | {"config.json": config, "model.safetensors": flipped(whole["model.safetensors"])})
    assert compare_export(str(tmp_path), written) == Changes(edited=["config.json", "model.safetensors"])


def test_converted_weights_and_a_corrected_card_are_no_damage(trained, tmp_path):
    whole, written = contents(trained / "model"), recorded_model(trained)
    weights = safetensors.numpy.load(whole["model.safetensors"])
    halves = safetensors.numpy.save({name: value.astype("float16") for name, value in weights.items()})
    put(tmp_path, whole | {"model.safetensors": halves, "README.md": whole["README.md"].upper()})
    assert compare_export(str(tmp_path), written) == Changes(edited=["README.md", "model.safetensors"])
