"""Build the stand-in for CUDA in `fake_cuda/`, and run the checks in `on_fake_gpu/` on it.

A framework finds two GPUs there. It places, compiles and launches as it would on real ones.
"""

import os
import subprocess
import sys
from pathlib import Path

TESTS = Path(__file__).parents[1]
LIBRARIES = "cudart.12 cublas.12 cublasLt.12 cudnn.9 cufft.11 cusolver.11 cusparse.12 nvidia-ml.1"
# Every matrix product is to reach cuBLAS, untuned and outside CUDA graphs.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false "
    "--xla_gpu_gemm_rewrite_size_threshold=0 --xla_gpu_enable_command_buffer="
)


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


def build_for_xla(folder, includes):
    """The same, with the libraries that TensorFlow and JAX load."""
    environment = build(folder, "tensorflow", includes)
    for library in LIBRARIES.split():
        (folder / f"lib{library.replace('.', '.so.')}").symlink_to("libcuda.so.1")
    return environment | {"XLA_FLAGS": XLA_FLAGS}


def run_checks(name, environment):
    path = TESTS / f"on_fake_gpu/check_{name}.py"
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
