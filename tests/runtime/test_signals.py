import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer.errors import Interrupted
from trainer.runtime.restart import RestartNeeded
from trainer.runtime.signals import stop_requests


def handlers():
    return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)


def test_sigterm_asks_to_stop_however_often_it_comes():
    before = handlers()
    with stop_requests() as stop:
        assert not stop.is_set()
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert stop.is_set()
    assert handlers() == before


def test_the_second_ctrl_c_does_not_wait():
    before = handlers()
    with pytest.raises(KeyboardInterrupt), stop_requests() as stop:
        signal.raise_signal(signal.SIGINT)
        asked = stop.is_set()
        signal.raise_signal(signal.SIGINT)
    assert asked and handlers() == before


def test_harmless_off_the_main_thread():
    def job():
        with stop_requests() as stop:
            return stop.is_set()

    with ThreadPoolExecutor() as pool:
        assert pool.submit(job).result() is False


@pytest.mark.parametrize("signalled", [False, True])
def test_a_job_that_was_told_to_stop_does_not_start_again(signalled):
    with pytest.raises(Interrupted) as raised, stop_requests():
        if signalled:
            signal.raise_signal(signal.SIGTERM)
        raise RestartNeeded("Starting again.", {})
    assert isinstance(raised.value, RestartNeeded) == (not signalled)
