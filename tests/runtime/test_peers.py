"""Real worker processes on loopback, which are killed, frozen and stalled.

The tests mostly wait, so mirror-image cases run side by side.
"""

import signal
import socket
from functools import partial

import pytest

from tests.runtime import scenarios
from tests.runtime.worker import Worker, free_ports, tf_config

pytestmark = pytest.mark.slow

TIMEOUT = 3
# The timeout, the same again as grace, and room for a busy machine.
LIMIT = 2 * TIMEOUT + 8


@pytest.fixture
def start(tmp_path):
    started = []

    def start(scenario, environments=None, timeout=TIMEOUT, replicas=1):
        if environments is None:
            ports = free_ports(2)
            environments = [tf_config(ports, index) for index in range(2)]
        for environment in environments:
            log = tmp_path / f"{len(started)}.log"
            started.append(Worker(scenario, environment, log, timeout, replicas))
        return started[-len(environments) :]

    yield start
    for worker in started:
        worker.process.kill()
        worker.process.join()


def assert_ends(worker, code, text=""):
    assert worker.exit_code(LIMIT) == code, worker.output
    assert text in worker.output
    assert "Traceback" not in worker.output


def test_slurm_tasks_exchange_values(start):
    step = {
        "SLURM_STEP_NUM_TASKS": "3",
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_STEP_TASKS_PER_NODE": "3",
        "SLURM_NODEID": "0",
        "MASTER_PORT": str(free_ports(3)[0]),
    }
    workers = start(scenarios.exchange, [step | {"SLURM_LOCALID": str(n)} for n in range(3)], timeout=30)
    for index, worker in enumerate(workers):
        worker.wait_for("index")
        assert_ends(worker, 0, f"index {index}")


def test_large_arrays_travel_in_slices(start):
    for worker in start(scenarios.exchange_in_slices, timeout=30):
        worker.wait_for("exchanged")
        assert_ends(worker, 0)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_loss_of_either_worker_interrupts_the_other(start, number):
    pairs = [start(scenarios.train) for _ in range(2)]
    for victim, workers in enumerate(pairs):
        for worker in workers:
            worker.wait_for("training")
        workers[victim].signal(number)
    for victim, workers in enumerate(pairs):
        assert_ends(workers[1 - victim], 75, "raised:")


def test_a_death_is_noticed_without_waiting_for_the_timeout(start):
    pairs = [start(partial(scenarios.die_between_calls, victim), timeout=600) for victim in range(2)]
    for victim, workers in enumerate(pairs):
        assert workers[victim].exit_code() == -signal.SIGKILL
        assert_ends(workers[1 - victim], 75, "raised: The connection to another worker was lost.")


def test_a_chief_lost_during_the_export_restarts_the_others_too(start):
    chief, other = start(scenarios.export_slowly)
    for worker in (chief, other):
        worker.wait_for("training")
    chief.signal(signal.SIGKILL)
    assert_ends(other, 75, "raised:")


def test_a_stalled_worker_ends_both(start):
    pairs = [start(partial(scenarios.stall, 0, "variable")), start(partial(scenarios.stall, 1, "all_reduce"))]
    for stalled, workers in enumerate(pairs):
        assert_ends(workers[1 - stalled], 75, "Hardware.peer_timeout_seconds")
        assert_ends(workers[stalled], 75, "on_lost:")


def test_a_peer_that_never_starts(start):
    for worker in start(scenarios.train, [tf_config(free_ports(2), index) for index in range(2)], timeout=1):
        assert_ends(worker, 75, "Not every worker joined within 1 s")


def test_either_worker_may_finish_late_and_the_chief_may_ask_late(start):
    pairs = [start(partial(scenarios.finish_apart, last)) for last in range(2)]
    for worker in start(scenarios.answer_a_slow_chief):
        assert_ends(worker, 0, "merged")
    for last, workers in enumerate(pairs):
        assert_ends(workers[1 - last], 0)
        assert_ends(workers[last], 0, "exported")


def test_sigterm_reaches_the_job_and_the_chief_may_save_alone(start):
    chief, other = start(scenarios.train)
    other.wait_for("training")
    other.signal(signal.SIGTERM)
    assert_ends(other, 75, "Stopped by a signal")
    assert_ends(chief, 75, "saved")


def test_a_failure_is_passed_on_without_waiting_for_the_timeout(start):
    chief, other = start(scenarios.fail, timeout=600)
    assert_ends(chief, 2)
    assert_ends(other, 75, "Worker 0 failed")


def test_workers_that_meet_one_error_each_report_it(start):
    for worker in start(scenarios.fail_apart, timeout=600):
        assert_ends(worker, 2, "Row 3")


def test_a_taken_port_is_named(start):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        [worker] = start(scenarios.train, [tf_config([port, *free_ports(1)], 0)])
        assert_ends(worker, 2, f"cannot listen on 127.0.0.1:{port}")


def test_replicas_can_go_on_after_one_runs_out_of_memory_in_the_first_step(start):
    [process] = start(scenarios.run_out_of_memory_at_once, [{}], timeout=30, replicas=2)
    assert_ends(process, 0, "total 5.0")
