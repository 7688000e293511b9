import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kithara_lite.training.stopping import Decision, StopRequests, process_start


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_asks_to_save_and_stop_and_the_old_handler_comes_back(number):
    if (before := signal.getsignal(number)) is signal.SIG_IGN and number == signal.SIGHUP:
        pytest.skip("The tests run under nohup.")
    with StopRequests() as stop:
        assert [stop.poll(False), stop.poll(True)] == [Decision(None, False), Decision(None, True)]
        signal.raise_signal(number)
        assert (stop.poll(False), stop.signal_number) == (Decision("signal", True), number)
    assert signal.getsignal(number) is before


def test_under_nohup_a_hang_up_stays_ignored():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with StopRequests() as stop:
            signal.raise_signal(signal.SIGHUP)
            assert stop.poll(False) == Decision(None, False)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_second_ctrl_c_leaves_at_once():
    with StopRequests():
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_process_that_a_reward_forks_dies_of_sigterm():
    child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=[signal.SIGTERM])
    with StopRequests() as stop, stop.abandoning(None):
        child.start()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_requests_work_off_the_main_thread():
    def train():
        with StopRequests() as stop:
            stop.request("callback")
            return stop.poll(False)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(train).result() == Decision("callback", True)


@pytest.mark.parametrize(("dispatch", "save"), [(1, 0), (50, 5), (7, 100)])
def test_the_time_limit_leaves_room_for_the_dispatch_in_flight_a_trial_and_a_save(
    monkeypatch, dispatch, save
):
    now = 1000
    monkeypatch.setattr(time, "monotonic", lambda: now)
    stop = StopRequests(10, started=900)
    while not (decision := stop.poll(False, save)).stop_reason:
        now += dispatch
    assert decision == Decision("time_limit", True)
    assert now + 2 * dispatch + save <= 1500 <= now + 3 * dispatch + 2 * save


def test_the_process_started_before_now():
    assert process_start() < time.monotonic()
