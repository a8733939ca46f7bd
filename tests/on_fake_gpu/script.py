"""The controls of the make-believe driver in `fake_cuda/driver.cc`."""

import ctypes
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from layerclock import _core
from layerclock._runtime.registry import Registry
from layerclock._runtime.selection import Selection
from layerclock._runtime.session import Session

MILLISECOND = 1_000_000
SECOND = 1000 * MILLISECOND

_driver = ctypes.CDLL("libcuda.so.1")
_driver.fake_count.restype = _driver.fake_now.restype = ctypes.c_int64
_driver.fake_stream.restype = _driver.fake_last_stream.restype = ctypes.c_void_p
_driver.fake_stream_of_new_context.restype = ctypes.c_void_p


def _make_up_the_recorders_time():
    maps = Path("/proc/self/maps").read_text().splitlines()
    library = str(Path(_core.__file__).resolve())
    own = [line.split()[0].split("-") for line in maps if line.endswith(library)]
    bounds = int(own[0][0], 16), int(own[-1][1], 16)
    _driver.fake_recorder_code(*map(ctypes.c_void_p, bounds))


_make_up_the_recorders_time()


def wait(nanoseconds):
    """Let time pass on the host."""
    _driver.fake_wait(ctypes.c_int64(nanoseconds))


def now():
    """The host's time, in seconds."""
    return _driver.fake_now() / SECOND


def finish():
    """Let time pass until all GPUs are idle."""
    _driver.fake_finish()


@contextmanager
def drifting(*speeds):
    """Each GPU's clock runs at this speed against the host's."""
    for device, speed in enumerate(speeds):
        _driver.fake_speed(device, ctypes.c_double(speed))
    try:
        yield
    finally:
        for device in range(len(speeds)):
            _driver.fake_speed(device, ctypes.c_double(1))


@contextmanager
def slow_copies(nanoseconds_a_byte):
    _driver.fake_copy_cost(ctypes.c_int64(nanoseconds_a_byte))
    try:
        yield
    finally:
        _driver.fake_copy_cost(ctypes.c_int64(0))


@contextmanager
def another_framework():
    """One that has a model instrumented during the block."""
    registry, model = Registry("another"), mock.Mock()
    anatomy = mock.Mock(is_leaf=lambda _: True)
    with registry.adding(Session(model, Selection(), anatomy)):
        yield
    registry.remove(id(model))


def count(name):
    """How often a call was made. Also "synchronise", "misuse", "live events" and copies."""
    return _driver.fake_count(name.encode())


def fail(name, skip=0, times=1):
    _driver.fake_fail(name.encode(), ctypes.c_int64(skip), ctypes.c_int64(times))


def current_context():
    context = ctypes.c_void_p()
    _driver.cuCtxGetCurrent(ctypes.byref(context))
    return context.value


class Stream:
    def __init__(self, device=0, handle=None):
        self.handle = handle or _driver.fake_stream(device)

    @classmethod
    def of_last_product(cls):
        return cls(handle=_driver.fake_last_stream())

    @classmethod
    def of_new_context(cls):
        return cls(handle=_driver.fake_stream_of_new_context())

    def spend(self, nanoseconds):
        _driver.fake_spend(ctypes.c_void_p(self.handle), ctypes.c_int64(nanoseconds))

    def held(self):
        """What is queued in this block finishes when it ends, or when its value is called."""
        return self._with(_driver.fake_hold)

    def captured(self):
        return self._with(_driver.fake_capture)

    @contextmanager
    def _with(self, switch):
        switch(ctypes.c_void_p(self.handle), True)
        try:
            yield lambda: switch(ctypes.c_void_p(self.handle), False)
        finally:
            switch(ctypes.c_void_p(self.handle), False)
