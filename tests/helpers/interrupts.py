"""Ctrl-C at a chosen moment."""

import sys
from pathlib import Path

import layerclock

SOURCE = str(Path(layerclock.__file__).parent)


def interrupted_at(moment, step):
    """Raise where Python looks for signals: as a function starts, and as a C function returns.

    Return how many such moments in layerclock's own code have passed.
    """
    passed = 0

    def watch(frame, event, _):
        nonlocal passed
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(SOURCE):
            passed += 1
            if passed == moment:
                raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        step()
    except KeyboardInterrupt:
        assert passed == moment
    finally:
        sys.setprofile(None)
    return passed
