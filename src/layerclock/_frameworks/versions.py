"""Which platforms and releases layerclock can time, checked before anything private is touched."""

from __future__ import annotations

import re
import sys
from importlib import metadata
from typing import Any

from layerclock._errors import LayerclockError, optional_import

TENSORFLOW = ((2, 20), (2, 22))
OLDEST_KERAS = (3, 12)
NEWEST_KERAS = (3, 16)
OLDEST_TORCH = (2, 3)
OLDEST_JAX = (0, 10, 2)
CONCRETE = {"concrete-ml": (1, 9), "concrete-python": (2, 10)}


def release(version: str) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def check_tensorflow() -> None:
    if sys.platform != "linux":
        raise LayerclockError(
            f"layerclock times TensorFlow on Linux only, and this is {sys.platform}. "
            "Use a Linux machine, a container or WSL."
        )
    try:
        import tensorflow as tf
    except ImportError as error:
        raise LayerclockError(
            f"TensorFlow cannot be imported ({error}). Run: pip install tensorflow"
        ) from error
    oldest, newest = TENSORFLOW
    if not oldest <= release(tf.__version__) <= newest:
        raise LayerclockError(
            f"layerclock supports TensorFlow {dotted(oldest)} to {dotted(newest)}, and this is "
            f"{tf.__version__}. Install one of those, or a layerclock that supports it."
        )


def check_torch() -> None:
    import torch

    if release(torch.__version__) < OLDEST_TORCH:
        raise LayerclockError(
            f"layerclock supports PyTorch {dotted(OLDEST_TORCH)} and later, and this is "
            f"{torch.__version__}. Run: pip install --upgrade torch"
        )


def check_jax() -> None:
    import jax

    if tuple(map(int, re.findall(r"\d+", jax.__version__)[:3])) < OLDEST_JAX:
        raise LayerclockError(
            f"layerclock needs JAX {dotted(OLDEST_JAX)} or later, and this is {jax.__version__}, "
            "so run: pip install --upgrade jax"
        )
    optional_import("google.protobuf", "Timing JAX")


def check_fastai() -> None:
    optional_import("fastai", "Timing a learner")
    check_torch()


def check_concrete() -> None:
    for package, supported in CONCRETE.items():
        if release(found := metadata.version(package)) != supported:
            raise LayerclockError(
                f"layerclock supports {package} {dotted(supported)}, and this is {found}. Run: "
                "pip install 'concrete-ml==1.9.*', or layerclock.remove(model) to go on untimed."
            )


_BACKEND_CHECKS = {"tensorflow": check_tensorflow, "jax": check_jax, "torch": check_torch}


def keras_complaint(library: Any) -> str | None:
    """Why the models of `keras` or `tf_keras` cannot be timed, if they cannot."""
    if library.__name__ == "tf_keras":
        return None  # its releases are TensorFlow's
    if release(library.__version__) < OLDEST_KERAS:
        return (
            f"layerclock supports Keras {dotted(OLDEST_KERAS)} to {dotted(NEWEST_KERAS)}, and this "
            f"is {library.__version__}. Run: pip install 'keras>={dotted(OLDEST_KERAS)}'"
        )
    if (backend := library.backend.backend()) not in _BACKEND_CHECKS:
        return (
            f"layerclock times Keras on TensorFlow, JAX and PyTorch, and this Keras runs on "
            f"{backend!r}. Set KERAS_BACKEND to one of those before importing Keras."
        )
    return None


def keras_backend(library: Any) -> str:
    """Raise if its models cannot be timed."""
    if complaint := keras_complaint(library):
        raise LayerclockError(complaint)
    return "tensorflow" if library.__name__ == "tf_keras" else str(library.backend.backend())


def check_keras(library: Any) -> None:
    _BACKEND_CHECKS[keras_backend(library)]()


def check_keras_3() -> None:
    check_keras(optional_import("keras", "layerclock.Callback"))


def keras_caveats(library: Any) -> list[str]:
    """Keras has a release every few weeks, so a newer one is tried, with this in every report."""
    if library.__name__ != "keras" or release(library.__version__) <= NEWEST_KERAS:
        return []
    return [
        f"Keras {library.__version__} is newer than {dotted(NEWEST_KERAS)}, the last that "
        "layerclock was tested with. Run `layerclock doctor` to check that it is timed correctly."
    ]
