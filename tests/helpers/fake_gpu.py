"""Build the stand-in for CUDA in `fake_cuda/`, and run the checks in `on_fake_gpu/` on it.

A framework finds two GPUs there. It places, compiles and launches as it would on real ones.
"""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]


def build(folder, framework, includes):
    """Return the environment in which a process loads it."""
    sources = [TESTS / "fake_cuda/driver.cc", *TESTS.glob(f"fake_cuda/{framework}*.cc")]
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wl,-Bsymbolic,-soname,libcuda.so.1"]
    flags += [f"-isystem{each}" for each in includes]
    library = folder / "libcuda.so.1"
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *sources, "-o", library], check=True)
    search = [str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return os.environ | {
        "FAKE_CUDA": "1",
        "LD_LIBRARY_PATH": ":".join(search),
        "LD_PRELOAD": str(library),
    }


def run_checks(name, environment):
    path = TESTS / f"on_fake_gpu/check_{name}.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
