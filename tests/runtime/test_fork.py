import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from numba.core.compiler_lock import global_compiler_lock

import fltop
from reference import make_peaked_emissions

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

TOKENS = ["-", "|", "a", "b"]
EMISSIONS = make_peaked_emissions(TOKENS, "a b")


class BlockingLM:
    """In the process `parent_pid`, `score` blocks until the event is set."""

    def __init__(self):
        self.parent_pid, self.entered, self.released = None, threading.Event(), threading.Event()

    def start(self, start_with_nothing):
        return 0

    def score(self, state, index):
        if os.getpid() == self.parent_pid:
            self.entered.set()
            self.released.wait()
        return 0, -1.0

    def finish(self, state):
        return 0, 0.0


def succeeds_in_child(target):
    child = multiprocessing.get_context("fork").Process(target=target)
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


def test_forked_child_decodes_while_parent_is_in_lm_callback():
    decoder = fltop.Decoder(TOKENS, lm := BlockingLM(), {"ab": [["a", "b"]]})
    expected, stream = decoder.decode(EMISSIONS), decoder.stream()

    def check_decoding():
        assert decoder.decode(EMISSIONS) == expected
        with pytest.raises(ValueError, match="finished or failed"):
            stream.finish()  # The fork interrupted its `feed`.

    lm.parent_pid = os.getpid()
    with ThreadPoolExecutor() as pool:
        pool.submit(stream.feed, EMISSIONS)
        try:
            assert lm.entered.wait(120) and succeeds_in_child(check_decoding)
        finally:
            lm.released.set()
    assert stream.finish() == expected


def test_forked_child_acquires_compiler_lock_held_by_parent():
    entered, released = threading.Event(), threading.Event()

    def hold_compiler_lock():
        with global_compiler_lock:
            entered.set()
            released.wait(0.2)

    with ThreadPoolExecutor() as pool:
        pool.submit(hold_compiler_lock)
        assert entered.wait(60) and succeeds_in_child(global_compiler_lock.acquire)
