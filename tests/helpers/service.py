"""What `test_service.py` tries in a process of its own: just one, since TVM loads slowly."""

import ctypes
import gc
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from onnx_models import noise, parse

import tvm_dtype_passes as dp

W = noise(256, 256) / 16
SOURCE = parse("(float[n,256] x) => (y) { a = MatMul(x, w) b = Tanh(a) y = MatMul(b, w) }", w=W)
model = dp.compile(SOURCE)


def is_right(rows):
    x = np.ones((rows, 256), "float32")
    return np.allclose(model.run({"x": x})["y"], np.tanh(x[0] @ W) @ W, atol=1e-4)


def megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6


def a_child_runs(leave):
    if not (child := os.fork()):
        signal.alarm(60)
        leave(0 if all(is_right(64) for _ in range(40)) else 1)
    assert os.waitpid(child, 0)[1] == 0


def threads_that_help_each_other_leave_no_tile_out():
    for rows in range(1, 400, 19):
        x = noise(rows, 256)
        np.testing.assert_allclose(model.run({"x": x})["y"], np.tanh(x @ W) @ W, atol=1e-4)


def short_lived_threads_leave_nothing():
    before = len(os.listdir("/proc/self/task"))
    for _ in range(20):
        thread = threading.Thread(target=is_right, args=[64])
        thread.start()
        thread.join()
    assert len(os.listdir("/proc/self/task")) <= before + 2


def forks_beside_a_busy_thread():
    done, feeds = threading.Event(), {"x": noise(512, 256)}

    def keep_busy():
        while not done.is_set():
            model.run(feeds)

    threading.Thread(target=keep_busy, daemon=True).start()
    with multiprocessing.get_context("fork").Pool(2) as pool:
        done.set()
        assert all(pool.map_async(is_right, [64, 65]).get(60))


def ctrl_c_stops_a_run():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    feeds = {"x": noise(64, 256)}
    for _ in range(10):
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.002)
            for _ in range(10_000):
                model.run(feeds)
        assert is_right(64)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def memory_follows_neither_shapes_nor_data():
    text = "(int64[1] n) => (y) { a = Expand(one, n) b = CumSum(a, zero) y = ReduceMax(b) }"
    by_data = dp.compile(parse(text, one=np.float32(1), zero=0))
    before = megabytes()
    for rows in range(2000, 1800, -8):
        assert is_right(rows)
        by_data.run({"n": [rows * 256]})
    assert megabytes() - before < 40


def an_export_without_room_is_an_error():
    Path("m.so").write_text("the last release")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(dp.Error, match="File too large"):
            model.export("m.so")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert (os.listdir(), Path("m.so").read_text()) == (["m.so"], "the last release")


assert is_right(64)
threads_that_help_each_other_leave_no_tile_out()
short_lived_threads_leave_nothing()
time.sleep(0.5)  # workers that are asleep are the ones that a child would wait for
a_child_runs(sys.exit)
forks_beside_a_busy_thread()
ctrl_c_stops_a_run()
for _ in range(200):  # so many quick calls that this thread gets workers of its own
    is_right(1)
a_child_runs(os._exit)
ctrl_c_stops_a_run()
memory_follows_neither_shapes_nor_data()
an_export_without_room_is_an_error()
is_right(20_000)
in_use = megabytes()
model = None
assert in_use - megabytes() > 30
