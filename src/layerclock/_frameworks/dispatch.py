"""The list of frameworks. Picking one imports no library that the user has not."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from layerclock._errors import unsupported_versions
from layerclock._frameworks import versions
from layerclock._frameworks.keras import script_hooks
from layerclock._frameworks.patching import Function
from layerclock._frameworks.protocol import Framework
from layerclock._frameworks.torch import script_hooks as torch_script_hooks


class Entry(NamedTuple):
    library: str  # the module that has the base class of its models
    model_class: str
    folder: str  # in this package. Its `framework.py` has `FRAMEWORK`.
    check_versions: Callable[[], None]
    name: str  # in the message for a release that cannot be hooked
    script_hooks: Mapping[str, Function] = {}  # for `layerclock run`, by the library to wait for
    diagnosed_as: str | None = None  # its name in `layerclock doctor`, if it has a self-test
    backend: str | None = None  # the one that Keras must run on

    def has(self, kind: type) -> bool:
        """Whether this is a class of its models."""
        library: Any = sys.modules.get(self.library)
        if not issubclass(kind, getattr(library, self.model_class, ())):
            return False
        return self.backend is None or self.backend == versions.keras_backend(library)

    @property
    def module(self) -> str:
        return f"layerclock._frameworks.{self.folder}.framework"

    def load(self) -> Framework:
        self.check_versions()
        try:
            framework: Framework = importlib.import_module(self.module).FRAMEWORK
            framework.find_libraries()
        except (ImportError, AttributeError) as error:
            raise unsupported_versions(self.name, error) from error
        return framework


_KERAS_SCRIPTS = dict.fromkeys(("keras", "tf_keras"), script_hooks.follow)
_TORCH_SCRIPTS: dict[str, Function] = {
    "torch": torch_script_hooks.follow,
    "lightning.pytorch.trainer.trainer": torch_script_hooks.follow_lightning,
    "pytorch_lightning.trainer.trainer": torch_script_hooks.follow_lightning,
}
_BOTH = "TensorFlow and Keras"

KERAS = {
    backend: Entry("keras", "Layer", backend, versions.check_keras_3, name, hooks, backend=backend)
    for backend, name, hooks in (
        ("tensorflow", _BOTH, _KERAS_SCRIPTS),
        ("jax", "JAX and Keras", {}),
        ("torch", "PyTorch and Keras", {}),
    )
}
PYTORCH = Entry(
    "torch.nn", "Module", "torch", versions.check_torch, "PyTorch", _TORCH_SCRIPTS, "PyTorch"
)
FASTAI = Entry("fastai.learner", "Learner", "torch.fastai", versions.check_fastai, "PyTorch")
TENSORFLOW = Entry(
    "tensorflow", "Module", "tensorflow", versions.check_tensorflow, _BOTH, {}, "TensorFlow"
)
JAX = Entry("jax", "", "jax", versions.check_jax, "JAX", {}, "JAX")
_ON_JAX = [
    JAX._replace(library=library, model_class="Module", diagnosed_as=None)
    for library in ("flax.nnx", "flax.linen", "equinox")
]
# The first that fits is taken. On another backend, a Keras layer is a PyTorch module too.
FRAMEWORKS = (*KERAS.values(), PYTORCH, FASTAI, TENSORFLOW, JAX, *_ON_JAX)


def entry_for(kind: type) -> Entry | None:
    return next((entry for entry in FRAMEWORKS if entry.has(kind)), None)


def framework_for(model: object) -> Framework:
    if entry := entry_for(type(model)):
        return entry.load()
    given = (
        f"the class {model.__name__}, not an instance of it"
        if isinstance(model, type)
        else f"a {type(model).__module__}.{type(model).__qualname__}"
    )
    raise TypeError(
        "layerclock needs a Keras model or a tf.Module, a torch.nn.Module or a fastai Learner, "
        f"or a module of Flax or Equinox, and was given {given}."
    )


def active_frameworks() -> list[Framework]:
    """Those of which some model is instrumented."""
    modules = (sys.modules.get(name) for name in _MODULES)
    loaded = (getattr(module, "FRAMEWORK", None) for module in modules)
    return [framework for framework in loaded if framework and framework.sessions]


_MODULES = tuple(dict.fromkeys(entry.module for entry in FRAMEWORKS))
