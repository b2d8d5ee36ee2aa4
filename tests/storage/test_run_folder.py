import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer import storage
from trainer.errors import Interrupted, TrainerError, UserError


def uploads(gcs):
    return [name.split("/", 1)[1] for method, name, _ in gcs.changes if ".lease" not in name]


def failure(run):
    try:
        run.check()
    except TrainerError as error:
        return error
    return None


def test_live_files_carry_over_between_runs(folder):
    with storage.RunFolder(folder) as run:
        (run.local / "tensorboard").mkdir()
        for name in ("metrics.jsonl", "eval.json", "tensorboard/events"):
            (run.local / name).write_text("1")
    with storage.RunFolder(folder) as run:
        assert (run.local / "tensorboard/events").read_text() == "1"
        (run.local / "eval.json").unlink()
        with (run.local / "metrics.jsonl").open("a") as file:
            file.write("2")
        run.sync()
        run.check()
        assert storage.read_bytes(f"{folder}/metrics.jsonl") == b"12"
    assert set(storage.list_files(folder)) - {".lock"} == {"metrics.jsonl", "tensorboard/events"}


def test_a_second_run_is_refused(folder, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "2")
    with storage.RunFolder(folder) as first:
        with pytest.raises(UserError, match="Another run"), storage.RunFolder(folder):
            pass
        first.sync()


@pytest.mark.slow
def test_a_killed_run_is_taken_over(folder, start_python):
    child = start_python(f"with storage.RunFolder('{folder}'): print('claimed'); time.sleep(60)")
    assert child.stdout.readline() == "claimed\n"
    child.kill()
    child.wait()
    with storage.RunFolder(folder) as run:
        run.sync()


@pytest.mark.slow
def test_a_frozen_run_writes_nothing_after_a_takeover(remote, start_python):
    child = start_python(
        "import signal\n"
        f"with storage.RunFolder('{remote}') as run:\n"
        "    print('claimed'); os.kill(os.getpid(), signal.SIGSTOP)\n"
        "    (run.local / 'status.json').write_text('stale')\n"
        f"    for act in (lambda: storage.remove('{remote}/kept'), run.sync, run.check):\n"
        "        try: act()\n"
        "        except Exception as error: print(error)"
    )
    assert child.stdout.readline() == "claimed\n"
    with storage.RunFolder(remote) as run:
        storage.write_bytes(f"{remote}/kept", b"")
        child.send_signal(signal.SIGCONT)
        assert child.stdout.read().count("lost its claim") == 3
        run.sync()
        assert storage.list_files(remote) == [".lease", "kept"]


def test_one_of_two_simultaneous_runs_wins(remote, monkeypatch):
    monkeypatch.setenv("TRAINER_LEASE_SECONDS", "2")
    refused = threading.Event()

    def claim(_):
        try:
            with storage.RunFolder(remote):
                return refused.wait(10)
        except UserError:
            return refused.set()

    with ThreadPoolExecutor(2) as pool:
        assert set(pool.map(claim, range(2))) == {True, None}


def test_a_lease_survives_lost_replies(gcs, remote, eventually):
    gcs.inject = lambda request: "cut_reply" if request.method == "POST" and gcs.faults < 4 else None
    with storage.RunFolder(remote) as run:
        eventually(lambda: len(gcs.changes) > 4)
        run.sync()
    assert storage.list_files(remote) == []


def test_an_unwritable_folder_is_refused_on_entry(gcs, remote, tmp_path):
    (tmp_path / "file").touch()
    gcs.inject = lambda request: 403 if request.method == "POST" else None
    for path in (f"{tmp_path}/file", f"{tmp_path}/file/run", remote):
        with pytest.raises(UserError, match=path), storage.RunFolder(path):
            pass


def test_only_changes_are_uploaded_in_the_background(gcs, remote, monkeypatch, eventually):
    monkeypatch.setattr("trainer.storage.gcs.mirror.SYNC_SECONDS", 0.05)
    for name in ("config.gin", "model/weights"):
        storage.write_bytes(f"{remote}/{name}", b"same")
    gcs.changes.clear()
    with storage.RunFolder(remote) as run:
        assert storage.list_files(str(run.local)) == ["config.gin"]
        storage.write_bytes(f"{run.local}/config.gin", b"same")
        (run.local / ".draft").write_text("private")
        storage.write_bytes(f"{run.local}/status.json", b"running")
        eventually(lambda: uploads(gcs))
        time.sleep(0.15)
    assert uploads(gcs) == ["status.json"]
    assert not run.local.exists()


def test_losing_the_mirror_deletes_nothing(remote):
    storage.write_bytes(f"{remote}/notes.txt", b"")
    with pytest.raises(TrainerError, match="Could not upload"), storage.RunFolder(remote) as run:
        shutil.rmtree(run.local)
    assert storage.list_files(remote) == ["notes.txt"]


def test_failed_uploads_are_reported(gcs, remote, monkeypatch, eventually):
    monkeypatch.setattr("trainer.storage.gcs.mirror.SYNC_SECONDS", 0.05)
    monkeypatch.setenv("TRAINER_RETRY_SECONDS", "0.2")
    gcs.inject = lambda request: 503 if request.name.endswith(".jsonl") else None
    with pytest.raises(Interrupted, match="metrics.jsonl"), storage.RunFolder(remote) as run:
        (run.local / "metrics.jsonl").write_text("1")
        eventually(lambda: isinstance(failure(run), Interrupted))


def test_a_failing_run_uploads_its_status_and_keeps_its_error(gcs, remote):
    for status in (None, 403):
        with pytest.raises(ZeroDivisionError), storage.RunFolder(remote) as run:
            (run.local / "status.json").write_text(f"failed {status}")
            gcs.inject = lambda request, status=status: status
            raise ZeroDivisionError
    assert uploads(gcs) == ["status.json"]
