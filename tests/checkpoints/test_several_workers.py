"""Three workers save and load together. They are threads, whose all-reduce is a sum in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trainer import storage
from trainer.checkpoints import writing
from trainer.checkpoints.array_files import Piece
from trainer.checkpoints.format import DamagedCheckpoint
from trainer.checkpoints.store import CheckpointStore
from trainer.checkpoints.workers import Workers
from trainer.errors import TrainerError
from trainer.runtime.host_collectives import HostCollectives

WORKERS = 3
TENSOR = np.arange(-30, 30, dtype=np.float32).reshape(6, 10) * np.float32(-0.5)  # with a negative zero


@pytest.fixture(autouse=True)
def all_reduce_in_memory(monkeypatch):
    barrier = threading.Barrier(WORKERS, timeout=30)
    sent = {}

    def all_reduce(hosts, values):
        sent[hosts.rank] = values
        barrier.wait()
        total = np.sum(list(sent.values()), axis=0)
        barrier.wait()
        return total

    monkeypatch.setattr(HostCollectives, "_all_reduce", all_reduce)


def on_all(folders, work):
    """Calls `work(store)` on each worker, and returns what each one returned or raised."""
    with ThreadPoolExecutor(WORKERS) as pool:
        futures = [
            pool.submit(work, CheckpointStore(folder, 1, workers=Workers(HostCollectives(rank, WORKERS, 30))))
            for rank, folder in enumerate(folders)
        ]
    return [future.exception() or future.result() for future in futures]


def save(folders, step):
    def save_own_pieces(store):
        start = 20 * store.workers.rank
        values = TENSOR.reshape(-1)[start : start + 20]
        store.save(step, {name: Piece(values, start, TENSOR.shape) for name in "ab"}, {})
        store.wait()

    return on_all(folders, save_own_pieces)


def assert_holds_only(folder, step):
    checkpoint = CheckpointStore(folder, 1).load(step)
    assert {name: array.tobytes() for name, array in checkpoint.arrays.items()} == dict.fromkeys(
        "ab", TENSOR.tobytes()
    )
    names = [*checkpoint.arrays.files, "checkpoint.json"]
    assert storage.list_files(folder) == sorted(f"step-{step}/{name}" for name in names)


@pytest.fixture
def writers(monkeypatch):
    """The threads that have written arrays."""
    write_file, threads = writing.write_file, set()

    def recorded(path, pieces):
        threads.add(threading.current_thread())
        return write_file(path, pieces)

    monkeypatch.setattr(writing, "write_file", recorded)
    return threads


def test_each_worker_writes_its_own_pieces_to_a_shared_folder(folder, writers):
    assert save([folder] * WORKERS, 1) == [None] * WORKERS
    assert len(writers) == WORKERS
    assert_holds_only(folder, 1)


def test_the_chief_writes_all_if_one_worker_does_not_see_its_folder(folder, tmp_path, writers, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 100)
    assert save([folder, folder, str(tmp_path / "elsewhere")], 1) == [None] * WORKERS
    assert len(writers) == 1
    assert_holds_only(folder, 1)
    assert not (tmp_path / "elsewhere").exists()


def test_the_chief_writes_all_if_it_does_not_see_what_a_worker_writes(tmp_path, monkeypatch):
    lower, upper = str(tmp_path / "lower"), str(tmp_path / "upper")
    exists = storage.exists
    # As in an overlay file system, the upper folder shows the lower one's files too.
    monkeypatch.setattr(storage, "exists", lambda path: exists(path) or exists(path.replace(upper, lower)))
    assert save([lower, lower, upper], 1) == [None] * WORKERS
    assert_holds_only(lower, 1)


def test_one_workers_failure_fails_the_save_on_all_and_loses_nothing(tmp_path, monkeypatch):
    folders = [str(tmp_path)] * WORKERS
    save(folders, 1)
    write_file = writing.write_file

    def fill_the_last_disk(path, pieces):
        if "arrays-00002-" in path:
            raise OSError("No space left on device")
        return write_file(path, pieces)

    with monkeypatch.context() as patches:
        patches.setattr(writing, "write_file", fill_the_last_disk)
        errors = save(folders, 2)
    assert all(isinstance(error, TrainerError) and "No space left" in str(error) for error in errors)
    assert on_all(folders, lambda store: store.latest().step) == [1] * WORKERS
    save(folders, 3)
    assert_holds_only(folders[0], 3)


@pytest.mark.parametrize("is_shared", [True, False])
def test_damage_to_one_workers_file_is_raised_on_all(tmp_path, is_shared):
    folders = [str(tmp_path), *[str(tmp_path if is_shared else tmp_path / "elsewhere")] * 2]
    save(folders, 1)
    (file,) = tmp_path.glob("step-1/arrays-00002-*")
    file.write_bytes(file.read_bytes()[:-1])
    assert all(isinstance(error, DamagedCheckpoint) for error in on_all(folders, lambda store: store.load(1)))
