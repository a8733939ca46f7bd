"""The one recipe that compiles the marker op, for the TensorFlow that this Python imports.

The wheel's build runs it as a script, so it imports nothing of layerclock:
python op_recipe.py SOURCES OUTPUT_FOLDER COMPILER
"""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

LIBRARY, FACTS = "libmarker_op.so", "marker_op.json"

_SOURCES = ("tensorflow/marker_op.cc", "tensorflow/compiler_hook.cc", "xla/xla_handler.cc")
_TENSORFLOW_LIBRARIES = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")
_INCLUDES = ("", "highwayhash", "farmhash_archive/src", "llvm-project/mlir/include")


def facts() -> dict[str, Any]:
    """What tells one build of TensorFlow from another. The op fits only the one that it was for.

    Distributions can share a version number and differ in their ABI, but not in these sizes too.
    """
    return {
        "tensorflow": tf.__version__,
        "commit": tf.__git_version__,
        "cxx11_abi": tf.sysconfig.CXX11_ABI_FLAG,
        "cuda": bool(tf.sysconfig.get_build_info().get("is_cuda_build")),
        "sizes": [path.stat().st_size if path.exists() else None for path in _libraries()],
    }


def command(compiler: Sequence[str], sources: Path, output: Path) -> list[str]:
    """No run path is set: TensorFlow's libraries are in the process when the op is loaded."""
    headers = Path(tf.sysconfig.get_include())
    folders = [headers / "external" / each if each else headers for each in _INCLUDES]
    return [
        *compiler,
        *("-std=c++17", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        *(flag for flag in tf.sysconfig.get_compile_flags() if flag.startswith("-D")),
        *(part for folder in folders for part in ("-isystem", str(folder))),
        *(str(sources / name) for name in _SOURCES),
        *map(str, _libraries()),
        *("-Wl,--no-undefined", "-o", str(output)),
    ]


def _libraries() -> list[Path]:
    return [Path(tf.sysconfig.get_lib(), name) for name in _TENSORFLOW_LIBRARIES]


if __name__ == "__main__":
    sources, folder = map(Path, sys.argv[1:3])
    warnings = ("-Wall", "-Wextra", "-Wno-uninitialized")  # GCC sees such a use inside Abseil
    subprocess.run(command([*sys.argv[3:], *warnings], sources, folder / LIBRARY), check=True)
    (folder / FACTS).write_text(json.dumps(facts()))
