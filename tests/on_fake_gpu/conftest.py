import os

import pytest

from layerclock import _core

# Without the make-believe driver there is nothing to check. `fake_gpu.py` provides it.
collect_ignore_glob = [] if os.environ.get("FAKE_CUDA") else ["*.py"]


@pytest.fixture(autouse=True)
def well_behaved():
    """No check may misuse the driver or leave an event behind."""
    import script

    script.finish()
    yield
    _core.release_events()
    assert script.count("misuse") == 0
    assert script.count("live events") == 0
