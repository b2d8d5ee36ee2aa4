"""Two real worker processes on loopback give one process's result, whatever happens to either."""

import shutil
import signal

import pytest

from tests.runtime.worker import free_ports, tf_config
from tests.support import jobs
from tests.support.forks import fork_server
from tests.support.gcs import emulated_gcs
from tests.support.mock_hub import MODEL, fake_hub, use_the_environments
from tests.support.traps import Trap
from tests.support.unbroken import assert_unbroken, job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(zoo):
    # The best score is not the last, so both workers must load its weights before the export.
    return job(zoo) | {
        "Training_best_metric": "examples",
        "Training_greater_is_better": True,
        "Training_eval_every": 9,
    }


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return jobs.run(tmp_path_factory.mktemp("alone"), settings)


@pytest.fixture(scope="module")
def start(settings, tmp_path_factory):
    def start(folder, traps=(None, None), changes=({}, {}), hubs=None):
        """Each worker has a cache and a temporary folder of its own, as on two hosts."""
        ports, workers = free_ports(2), []
        for index, (trap, change) in enumerate(zip(traps, changes, strict=True)):
            disk = str(tmp_path_factory.mktemp("host"))
            host = tf_config(ports, index) | {"TRAINER_CACHE": disk, "TMPDIR": disk}
            first = None
            if hubs:
                host |= {"HF_ENDPOINT": hubs[index].url, "no_proxy": "127.0.0.1"}
                first = use_the_environments
            own = settings | change | {"Hardware_cpu_replicas": 1}
            workers.append(forks.start(folder, own, trap, host, first=first))
        return workers

    with fork_server() as forks:
        yield start


def on_worker(index, step, name):
    return [Trap("step", step, name) if each == index else None for each in range(2)]


def test_two_workers_outlive_signals_to_either(start, settings, alone, tmp_path):
    folder = tmp_path / "run"
    # The wish travels with step 2, and is read after step 3.
    for worker in start(folder, on_worker(1, 1, "SIGTERM")):
        worker.assert_ends(75, "saved at step 3")
    assert jobs.Output(folder).json("status.json")["state"] == "preempted"

    chief, other = start(folder, on_worker(0, 6, "SIGKILL"))
    chief.assert_ends(-signal.SIGKILL, "after step 3")
    other.assert_ends(75, "Run the same command again")
    one_process = shutil.copytree(folder, tmp_path / "copy")

    for worker in start(folder):
        worker.assert_ends(0)
    status = jobs.Output(folder).json("status.json")
    assert (status["strategy"], status["replicas"], status["resumed_from"]) == ("multi_worker", 2, 4)
    assert_unbroken(folder, alone, 1e-4)

    for worker in start(folder):
        worker.assert_ends(0)
    assert jobs.Output(folder).json("status.json") == status

    assert jobs.run(one_process, settings).json("status.json")["resumed_from"] == 4
    assert_unbroken(one_process, alone, 1e-4)


def test_workers_with_no_shared_disk_resume_from_gcs(start, settings, alone, monkeypatch):
    monkeypatch.setattr("trainer.storage.gcs.transfer.WRITE_GAP_SECONDS", 0.05)
    with emulated_gcs(lease_seconds=0.6) as gcs:
        output = jobs.Output(f"{gcs.url}/run")
        chief, other = start(output.folder, on_worker(1, 3, "SIGKILL"))
        other.assert_ends(-signal.SIGKILL)
        chief.assert_ends(75, "Run the same command again")
        assert output.json("status.json")["state"] == "preempted"

        for worker in start(output.folder, on_worker(0, 5, "SIGTERM")):
            worker.assert_ends(75, "saved at step 7")
        assert output.json("status.json")["resumed_from"] == 2

        jobs.run(output.folder, settings)
        assert_unbroken(output.folder, alone, 1e-4)


def test_workers_with_different_data_are_refused(start, zoo, tmp_path):
    for worker in start(tmp_path, changes=({}, {"Data_train": zoo.data(rows=22)})):
        worker.assert_ends(2, "The workers differ in Data.train")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_file_that_one_worker_lacks_stops_both(start, tmp_path):
    chief, other = start(tmp_path, changes=({}, {"Data_train": str(tmp_path / "absent.csv")}))
    other.assert_ends(2, "absent.csv")
    chief.assert_ends(2, "Worker 1 refused the job")


def test_lora_in_bfloat16_trains_on_two_workers(start, settings, tmp_path):
    lora = {"Model_lora_rank": 2, "Hardware_precision": "bfloat16", "Training_steps": 3}
    for worker in start(tmp_path / "two", changes=(lora, lora)):
        worker.assert_ends(0)
    alone = jobs.run(tmp_path / "one", settings | lora)
    assert jobs.Output(tmp_path / "two").losses == pytest.approx(alone.losses, abs=1e-2)


def test_every_worker_takes_the_chiefs_commit(start, settings, zoo, tmp_path):
    with fake_hub() as before, fake_hub() as after:
        commit = before.push(settings["Model_name"])
        after.push(settings["Model_name"])
        after.push(zoo.model())  # main moves between the two workers' requests
        from_hub = {"Model_name": MODEL, "Training_steps": 1}
        for worker in start(tmp_path, changes=(from_hub, from_hub), hubs=(before, after)):
            worker.assert_ends(0)
    assert jobs.Output(tmp_path).json("job.json")["commits"] == {MODEL: commit}
