"""Models from the hub: its outages, and branches that move under a run."""

import shutil
import time

import pytest
import safetensors.numpy

from tests.support import jobs
from tests.support.mock_hub import MODEL, fake_hub, use
from trainer.errors import Interrupted, UserError
from trainer.hub.files import lookup


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with fake_hub() as hub:
        use(hub.url, tmp_path / "hub-cache", monkeypatch.setattr)
        yield hub


@pytest.fixture
def old(zoo):
    return zoo.model(num_hidden_layers=1)


@pytest.fixture
def new(old, tmp_path):
    """The same model with other weights."""
    folder = shutil.copytree(old, tmp_path / "new")
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    doubled = {name: 2 * weight for name, weight in weights.items()}
    safetensors.numpy.save_file(doubled, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("status, part", [(429, "/api/models"), (503, "/api/models"), (503, "safetensors")])
def test_a_short_outage_is_waited_out(hub, old, status, part):
    commit = hub.push(old)
    failures = [status, status]
    hub.inject = lambda path: failures.pop() if failures and part in path else None
    folder = lookup.locate(MODEL, with_weights=True)
    assert not failures
    assert (folder / "model.safetensors").read_bytes() == hub.files[commit]["model.safetensors"]


@pytest.mark.parametrize("status", [429, 503])
def test_a_long_outage_is_an_interruption(hub, monkeypatch, status):
    monkeypatch.setenv("TRAINER_RETRY_SECONDS", "0.2")
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 100))  # the hub's client waits too
    hub.inject = lambda path: status
    with pytest.raises(Interrupted, match=f"kept failing.*{status}"):
        lookup.locate(MODEL, with_weights=True)


def test_a_cached_model_outlasts_an_outage(hub, old):
    hub.push(old)
    folder = lookup.locate(MODEL, with_weights=True)
    hub.inject = lambda path: 503
    assert lookup.locate(MODEL, True, lookup.commit_of(MODEL, None)) == folder


def test_a_mirror_that_lists_a_newer_commit_than_it_holds(hub, old):
    commit = hub.push(old)
    hub.listed_commit = "f" * 40
    assert lookup.locate(MODEL, with_weights=True).name == commit


def test_a_wrong_name_or_revision_is_not_retried(hub, old):
    hub.push(old)
    with pytest.raises(UserError, match="Check its name"):
        lookup.locate("someone/else", with_weights=True)
    with pytest.raises(UserError, match="no revision 'v9'.*Model.revision"):
        lookup.locate(MODEL, with_weights=True, revision="v9")
    assert len([path for path in hub.paths if "someone/" in path]) == 2


def test_a_signal_during_a_download_stays_an_interruption(hub, old, monkeypatch):
    hub.push(old)

    def signalled(*arguments, **options):
        raise Interrupted("Stopped.")

    monkeypatch.setattr("huggingface_hub.snapshot_download", signalled)
    with pytest.raises(Interrupted):
        lookup.locate(MODEL, with_weights=True)


def test_a_revision_chooses_the_files_and_a_folder_ignores_it(hub, old, new):
    commit = hub.push(old, "v1")
    hub.push(new)
    assert lookup.commit_of(MODEL, "v1") == commit
    assert lookup.locate(MODEL, with_weights=True, revision="v1").name == commit
    assert lookup.commit_of(str(new), "v1") is None
    assert lookup.locate(str(new), with_weights=True, revision="v1") == new


@pytest.mark.slow
def test_a_run_resumes_with_its_own_commit_after_the_branch_moves(hub, old, new, zoo, tmp_path, monkeypatch):
    settings = zoo.job(Model_name=MODEL, Training_steps=1)
    commit = hub.push(old)
    folder = tmp_path / "run"
    record = jobs.run(folder, settings).json("job.json")
    assert record["commits"] == {MODEL: commit}

    hub.push(new)
    use(hub.url, tmp_path / "another-hosts-cache", monkeypatch.setattr)
    assert jobs.run(folder, settings, Training_steps=2).json("status.json")["resumed_from"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["Distillation_teacher", "Preference_reference", "Model_adapter"])
def test_so_it_does_with_its_teacher_reference_or_adapter(hub, zoo, tmp_path, monkeypatch, setting):
    task = "preference" if setting == "Preference_reference" else "classification"
    settings = zoo.job(task, shallow=True, Training_steps=1, Model_lora_rank=2)
    kind = "adapter" if setting == "Model_adapter" else "model"
    first, second = (jobs.run(tmp_path / str(seed), settings, Run_seed=seed).path(kind) for seed in (1, 2))
    commit = hub.push(first)
    settings |= {setting: MODEL}
    folder = tmp_path / "run"
    assert jobs.run(folder, settings).json("job.json")["commits"] == {MODEL: commit}

    hub.push(second)
    use(hub.url, tmp_path / "another-hosts-cache", monkeypatch.setattr)
    assert jobs.run(folder, settings, Training_steps=2).json("status.json")["resumed_from"] == 1
