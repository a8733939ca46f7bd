"""The controls of the make-believe driver in `fake_cuda/driver.cc`."""

import ctypes
from contextlib import contextmanager

MILLISECOND = 1_000_000

_driver = ctypes.CDLL("libcuda.so.1")
_driver.fake_count.restype = ctypes.c_int64
_driver.fake_stream.restype = _driver.fake_last_stream.restype = ctypes.c_void_p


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
