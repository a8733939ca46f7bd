"""Keras has one backend in a process, which KERAS_BACKEND sets."""

from importlib.util import find_spec

from layerclock._frameworks.keras.self_test import runs_on

# None if Keras, or the backend that it is set to, is not installed.
BACKEND = next((x for x in ("tensorflow", "torch", "jax") if runs_on(x) and find_spec(x)), None)


def is_installed(requirement):
    """A library, or such as "keras:torch" for Keras on that backend."""
    library, _, backend = requirement.partition(":")
    return backend == BACKEND if backend else find_spec(library) is not None
