import json
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from trainer import storage
from trainer.checkpoints import array_files, writing
from trainer.checkpoints import format as checkpoint_format
from trainer.checkpoints.format import DamagedCheckpoint
from trainer.checkpoints.store import CheckpointStore
from trainer.errors import Interrupted, TrainerError, UserError


def arrays(step):
    return {"layer/kernel": np.full((20, 10), step, np.float32), "count": np.array(step)}


def saved(folder, *steps, keep=5, pinned=None):
    store = CheckpointStore(folder, keep)
    for step in steps:
        store.save(step, arrays(step), {"step": step}, pinned)
    store.wait()
    return store


def flipped(data, index, bit=0):
    return data[:index] + bytes([data[index] ^ (1 << bit)]) + data[index + 1 :]


DAMAGE = {
    "truncated": ("*.safetensors", lambda data: data[:-1]),
    "flipped": ("*.safetensors", lambda data: flipped(data, len(data) - 9)),
    "no arrays": ("*.safetensors", None),
    "no marker": ("*.json", None),
    "truncated marker": ("*.json", lambda data: data[:40]),
}


def damage(folder, step, kind):
    pattern, change = DAMAGE[kind]
    (path,) = storage.glob(f"{folder}/step-{step}/{pattern}")
    if change:
        storage.write_bytes(path, change(storage.read_bytes(path)))
    else:
        storage.remove(path)


def test_arrays_and_record_come_back(folder, monkeypatch):
    monkeypatch.setattr(writing, "FILE_BYTES", 50)
    state = {
        "transposed": np.arange(12, dtype=np.float32).reshape(3, 4).T,
        "strided": np.arange(20)[::2],
        "scalar": np.float16(2),
        "empty": np.zeros((0, 3), bool),
    }
    record = {"best": np.float32(0.5), "scale": float("inf"), "labels": ["négatif"]}
    store = CheckpointStore(folder, keep=1)
    assert store.latest() is None and store.steps() == []
    store.save(7, state, record)
    record["labels"].append("added after the save")
    store.wait()
    checkpoint = CheckpointStore(folder, keep=1).latest()
    assert checkpoint.step == 7
    assert checkpoint.record == {"best": 0.5, "scale": float("inf"), "labels": ["négatif"]}
    assert checkpoint.arrays.keys() == state.keys()
    for name, array in state.items():
        np.testing.assert_array_equal(checkpoint.arrays[name], array, strict=True)
    paths = storage.glob(f"{folder}/step-7/*.safetensors")
    files = [safetensors.numpy.load(storage.read_bytes(path)) for path in paths]
    assert len(files) == 3
    np.testing.assert_equal({name: array for file in files for name, array in file.items()}, state)


def test_any_part_of_a_tensor_is_read_and_checked_alone(folder, monkeypatch):
    monkeypatch.setattr(array_files, "BLOCK_BYTES", 64)
    tensor = np.arange(3000, dtype=np.float32).reshape(30, 100)
    store = CheckpointStore(folder, keep=1)
    store.save(1, {"small": np.ones(3), "tensor": tensor}, {})
    store.wait()
    (path,) = storage.glob(f"{folder}/step-1/*.safetensors")
    storage.write_bytes(path, flipped(storage.read_bytes(path), 11_000))
    read_range, sizes = storage.read_range, []

    def counted(path, start, stop):
        sizes.append(stop - start)
        return read_range(path, start, stop)

    monkeypatch.setattr(storage, "read_range", counted)
    stored = store.open(1).arrays
    for start, stop in [(0, 1), (7, 1501), (1501, 1502), (2999, 3000)]:
        sizes.clear()
        np.testing.assert_array_equal(stored.read("tensor", slice(start, stop)), np.arange(start, stop))
        assert sum(sizes) < 4 * (stop - start) + 2 * 64
    with pytest.raises(DamagedCheckpoint, match="fails its checksum"):
        stored["tensor"]


def test_a_missing_piece_is_never_read_as_zeros(tmp_path):
    store = CheckpointStore(str(tmp_path), keep=1)
    store.save(1, {"tensor": array_files.Piece(np.arange(4.0), 2, (2, 3))}, {})
    store.wait()
    assert store.load(1).arrays.read("tensor", slice(3, 5)).tolist() == [1, 2]
    with pytest.raises(DamagedCheckpoint, match="lacks a part of tensor"):
        store.load(1).arrays["tensor"]


def test_the_newest_and_the_pinned_are_kept(folder):
    storage.write_bytes(f"{folder}/step-notes/mine.txt", b"")
    store = saved(folder, 8, 9, 10, 11, keep=2, pinned=8)
    assert store.steps() == [11, 10, 8]
    assert storage.list_names(folder) == ["step-10", "step-11", "step-8", "step-notes"]
    assert store.latest(lambda checkpoint: checkpoint.record["step"] < 10).step == 8


def test_a_save_replaces_the_later_ones(tmp_path):
    assert saved(str(tmp_path), 3, 9, 5).steps() == [5, 3]


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_passed_over_and_never_counts_as_kept(folder, kind, caplog):
    store = saved(folder, 1, 2)
    damage(folder, 2, kind)
    with pytest.raises(DamagedCheckpoint):
        store.load(2)
    assert store.latest().step == 1
    assert "step-2 is damaged" in caplog.text
    saved(folder, 3, keep=2)
    assert storage.list_names(folder) == ["step-1", "step-3"]


def test_no_flipped_bit_in_the_marker_is_believed(tmp_path):
    store = saved(str(tmp_path), 1)
    marker = tmp_path / "step-1/checkpoint.json"
    data = marker.read_bytes()
    with marker.open("r+b", buffering=0) as file:
        for index in range(len(data)):
            for bit in range(8):
                file.seek(0)
                file.write(flipped(data, index, bit))
                with pytest.raises(DamagedCheckpoint):
                    store.load(1)


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-2/checkpoint.json").write_text(json.dumps({"format_version": 3, "other": "layout"}))
    store = saved(str(tmp_path), 1, keep=1)
    with pytest.raises(UserError, match="format version 3"):
        store.latest()


def test_a_save_is_in_the_background_and_invisible_until_committed(folder):
    saved(folder, 1)
    written, proceed = threading.Event(), threading.Event()
    store = CheckpointStore(folder, keep=1, before_commit=lambda: (written.set(), proceed.wait(30)))
    store.save(2, arrays(2), {})
    assert written.wait(30)
    store.check()
    assert store.steps() == [1]
    proceed.set()
    store.wait()
    assert store.steps() == [2]


def test_saving_over_a_step_keeps_it_whole(folder):
    saved(folder, 1)
    seen = []
    store = CheckpointStore(folder, 1, before_commit=lambda: seen.append(store.load(1).arrays["count"]))
    store.save(1, arrays(99), {})
    store.wait()
    assert (seen, store.load(1).arrays["count"]) == ([1], 99)
    assert len(storage.list_files(folder)) == 2


def test_a_disk_that_takes_no_more_is_reported(tmp_path, start_python):
    store = saved(str(tmp_path), 1)
    child = start_python(
        "import resource, numpy\n"
        "from trainer.checkpoints.store import CheckpointStore\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))\n"
        f"store = CheckpointStore('{tmp_path}', 1)\n"
        "store.save(2, {'a': numpy.ones(1000)}, {})\n"
        "for report in (store.wait, store.check):\n"
        "    try: report()\n"
        "    except Exception as error: print(type(error).__name__, error)"
    )
    lines = child.stdout.readlines()
    assert len(lines) == 2
    assert all(line.startswith("TrainerError") and "File too large" in line for line in lines)
    assert store.latest().step == 1


def test_a_failure_before_the_commit_commits_nothing(tmp_path):
    def refuse():
        raise TrainerError("the claim is lost")

    saved(str(tmp_path), 1)
    store = CheckpointStore(str(tmp_path), keep=1, before_commit=refuse)
    store.save(2, arrays(2), {})
    with pytest.raises(TrainerError, match="step-2 failed: the claim is lost"):
        store.save(3, arrays(3), {})
    assert store.steps() == [1]


@pytest.mark.parametrize("delay", [0.02, 0.05, 0.11])
def test_a_kill_while_saving_leaves_a_whole_checkpoint(tmp_path, start_python, delay):
    child = start_python(
        "import itertools, threading, numpy\n"
        "from trainer.checkpoints.store import CheckpointStore\n"
        f"store = CheckpointStore('{tmp_path}', 1)\n"
        "for count in itertools.count():\n"
        "    store.save(count // 2, {'a': numpy.full(100_000, count)}, {'count': count})\n"
        f"    if count == 1: threading.Timer({delay}, os.kill, (os.getpid(), 9)).start()"
    )
    assert child.wait() == -9
    checkpoint = CheckpointStore(str(tmp_path), 1).latest()
    assert (checkpoint.arrays["a"] == checkpoint.record["count"]).all()
    saved(str(tmp_path), checkpoint.step + 1, keep=1)
    assert len(list(Path(tmp_path).rglob("*"))) == 3


def test_a_save_makes_no_copy_of_the_arrays(tmp_path):
    state = {"a": np.ones(8 << 20, np.float32)}
    store = CheckpointStore(str(tmp_path), 1)
    tracemalloc.start()
    store.save(1, state, {})
    store.wait()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < state["a"].nbytes / 4


def test_version_1_is_read_a_part_at_a_time(tmp_path, monkeypatch):
    folder = str(tmp_path)
    monkeypatch.setattr(checkpoint_format, "FORMAT_VERSION", 1)
    name = checkpoint_format.file_name(0, "0123abcd")
    tensor = np.arange(4 << 20, dtype=np.float32)
    storage.write_bytes(f"{folder}/step-1/{name}", safetensors.numpy.save({"tensor": tensor}))
    files = {name: storage.checksum(f"{folder}/step-1/{name}")._asdict()}
    checkpoint_format.write_marker(f"{folder}/step-1", 1, files, {}, None)
    monkeypatch.setattr(checkpoint_format, "FORMAT_VERSION", 2)
    tracemalloc.start()
    part = CheckpointStore(folder, 1).open(1).arrays.read("tensor", slice(3_000_000, 3_000_100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(part, tensor[3_000_000:3_000_100])
    assert peak < tensor.nbytes / 4


def test_an_outage_is_not_damage(gcs, remote, monkeypatch, caplog):
    store = saved(remote, 1, 2)
    monkeypatch.setenv("TRAINER_RETRY_SECONDS", "0.2")
    gcs.inject = lambda request: "cut_reply" if request.name.endswith(".safetensors") else None
    with pytest.raises(Interrupted):
        store.latest().arrays["count"]
    with pytest.raises(Interrupted):
        saved(remote, 3, keep=1)
    assert store.steps() == [2, 1] and "damaged" not in caplog.text


def test_a_download_that_is_spoilt_on_its_way_is_repeated(gcs, remote):
    stored = saved(remote, 1).load(1).arrays
    faults = ["garble"] * 2
    gcs.inject = lambda request: faults.pop() if faults and request.query.get("alt") == "media" else None
    assert stored["count"] == 1 and not faults


def test_a_run_on_a_flaky_bucket(gcs, remote):
    gcs.fault_rate = 0.2
    with storage.RunFolder(remote) as run:
        store = CheckpointStore(f"{remote}/checkpoints", keep=2, before_commit=run.sync)
        for step in range(1, 4):
            storage.write_bytes(f"{run.local}/metrics.jsonl", b"%d" % step)
            store.save(step, arrays(step), {})
        store.wait()
        assert storage.read_bytes(f"{remote}/metrics.jsonl") == b"3"
    assert store.steps() == [3, 2] and store.latest().arrays["count"] == 3
    assert gcs.faults > 5


def test_another_jobs_checkpoints_are_neither_pruned_nor_counted_nor_saved_over(folder):
    saved(folder, 1, 4, 9)
    store = CheckpointStore(folder, keep=2, is_this_job=lambda record: "mine" in record)
    for step in (2, 3, 5):
        store.save(step, arrays(step), {"mine": True})
    store.save(9, arrays(0), {"mine": True})
    with pytest.raises(UserError, match="step-9 failed: its checkpoint.json is not this job's"):
        store.wait()
    assert store.steps() == [9, 5, 4, 3, 1]
    assert [store.load(step).arrays["count"] for step in (1, 4, 9)] == [1, 4, 9]
