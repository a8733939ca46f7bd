import importlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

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


@pytest.fixture
def problems_in_part(monkeypatch, tmp_path):
    """Run a part of `benchmarks/gpu.py` in earnest, with its stopwatch on the made-up time."""
    import script

    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from gpu_parts import check, planted

    monkeypatch.setattr(planted, "time", SimpleNamespace(perf_counter=script.now))
    monkeypatch.setattr(planted, "SIDE", 32)

    def run(name):
        path = tmp_path / "findings"
        path.write_text("")
        importlib.import_module(f"gpu_parts.{name}").run(check.Check(False, 1, path))
        findings = list(map(json.loads, path.read_text().splitlines()))
        assert any("worst_error" in each["figures"] for each in findings)
        return [each["problem"] for each in findings if each["problem"]]

    return run
