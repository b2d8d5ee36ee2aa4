"""Sharding over two real worker processes, and runs that move between levels and layouts."""

import shutil
import signal

import pytest
from tensorflow.python.ops import collective_ops

from tests.parallel.test_same_update import LEVELS, MODELS, UPDATE
from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.layouts import assert_same_figures
from tests.support.traps import Trap
from tests.support.unbroken import assert_unbroken, job
from trainer import storage

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def forks():
    with fork_server() as server:
        yield server


def two_workers(forks, folder, settings, traps=(None, None), others_folder=None, first=None):
    ports = free_ports(2)
    own = settings | {"Hardware_cpu_replicas": 1}
    return [
        forks.start(folder, own, traps[0], tf_config(ports, 0)),
        forks.start(others_folder or folder, own, traps[1], tf_config(ports, 1), first=first),
    ]


def refuse_to_read_the_chiefs_files():
    read_range = storage.read_range

    def read_own(path, start, stop):
        assert "arrays-00001-" in path
        print("read its own file", flush=True)
        return read_range(path, start, stop)

    storage.read_range = read_own


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("task", "family"), MODELS)
def test_two_workers_give_one_devices_run(forks, plain, tmp_path, task, family, level):
    settings, wanted = plain(task, family, **UPDATE)
    layout = {"Hardware_sharding": level, "Training_micro_batch_size": 1}
    for worker in two_workers(forks, tmp_path, settings | layout):
        worker.assert_ends(0)
    ours = jobs.Output(tmp_path)
    assert ours.json("status.json")["sharding"] == level
    assert_same_figures(ours, wanted)
    jobs.assert_same_run(ours, wanted)


@pytest.fixture(scope="module")
def best_is_not_last(zoo, tmp_path_factory):
    """A job that must load its best checkpoint before the export, and its unbroken run."""
    settings = job(zoo) | {
        "Training_best_metric": "examples",
        "Training_greater_is_better": True,
        "Training_eval_every": 9,
    }
    return settings, jobs.run(tmp_path_factory.mktemp("unbroken"), settings)


def test_a_run_moves_from_three_replicas_to_two_workers_to_one_device(forks, best_is_not_last, tmp_path):
    settings, unbroken = best_is_not_last
    full = settings | {"Hardware_sharding": "full"}
    folder = tmp_path / "run"
    stopped = forks.start(folder, full | {"Hardware_cpu_replicas": 3}, Trap("step", 1, "SIGTERM"), {})
    stopped.assert_ends(75, "saved at step")
    first_stop = jobs.Output(folder).checkpoints().steps()[0]

    for worker in two_workers(forks, folder, full, (None, Trap("step", 3, "SIGTERM"))):
        worker.assert_ends(75, "saved at step 5")
    assert jobs.Output(folder).json("status.json")["resumed_from"] == first_stop
    one_device = shutil.copytree(folder, tmp_path / "one_device")
    chief, other = two_workers(forks, folder, full, (None, Trap("step", 7, "SIGKILL")))
    other.assert_ends(-signal.SIGKILL)
    chief.assert_ends(75, "Run the same command again")
    # Only the second worker reads this file, yet both must go back to the checkpoint before.
    (damaged,) = folder.glob("checkpoints/step-6/arrays-00001-*")
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"flip")
    chief, other = two_workers(forks, folder, full, first=refuse_to_read_the_chiefs_files)
    chief.assert_ends(0, "step-6 is damaged")
    other.assert_ends(0, "read its own file")
    assert jobs.Output(folder).json("status.json")["resumed_from"] == 5
    assert_unbroken(folder, unbroken, 1e-4)

    status = jobs.run(one_device, settings).json("status.json")
    assert (status["sharding"], status["resumed_from"]) == ("none", 5)
    assert_unbroken(one_device, unbroken, 1e-4)


def test_a_folder_that_only_the_chief_sees_is_saved_to_and_resumed_from(forks, best_is_not_last, tmp_path):
    settings, unbroken = best_is_not_last
    full = settings | {"Hardware_sharding": "full"}
    folder, elsewhere = tmp_path / "run", tmp_path / "elsewhere"
    for worker in two_workers(forks, folder, full, (Trap("step", 1, "SIGTERM"), None), elsewhere):
        worker.assert_ends(75, "saved at step 3")
    for worker in two_workers(forks, folder, full, others_folder=elsewhere):
        worker.assert_ends(0)
    assert jobs.Output(folder).json("status.json")["resumed_from"] == 3
    assert_unbroken(folder, unbroken, 1e-4)
    assert not elsewhere.exists()


def test_a_frozen_base_in_bfloat16_is_sharded(forks, zoo, tmp_path):
    settings = job(zoo) | {"Model_lora_rank": 2, "Hardware_precision": "bfloat16", "Training_steps": 3}
    for worker in two_workers(forks, tmp_path / "two", settings | {"Hardware_sharding": "full"}):
        worker.assert_ends(0)
    jobs.assert_same_run(jobs.Output(tmp_path / "two"), jobs.run(tmp_path / "one", settings), 1e-2)


def refuse_large_broadcasts():
    """gRPC's limit is 2 GiB. Here it is one value, which is what a step count or a rank needs."""
    send = collective_ops.broadcast_send

    def send_small(tensor, shape, *more, **options):
        assert shape.num_elements() == 1
        return send(tensor, shape, *more, **options)

    collective_ops.broadcast_send = send_small


def test_no_weight_or_moment_is_broadcast(forks, plain, tmp_path):
    settings, wanted = plain("classification", "bert", **UPDATE)
    ports = free_ports(2)
    first = refuse_large_broadcasts
    for worker in [forks.start(tmp_path, settings, None, tf_config(ports, n), first=first) for n in range(2)]:
        worker.assert_ends(0)
    jobs.assert_same_run(jobs.Output(tmp_path), wanted)
