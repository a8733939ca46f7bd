import pytest
from drivers import EAGER, TRACED
from jax_drivers import JITTED
from keras_backend import is_installed

from layerclock._frameworks import autosave
from layerclock._runtime.registry import Registry

DRIVERS = EAGER | TRACED | JITTED


def installed(drivers):
    return [name for name, (library, _) in drivers.items() if is_installed(library)]


@pytest.fixture(params=installed(DRIVERS))
def driver(request):
    return DRIVERS[request.param][1]()


@pytest.fixture(params=installed(EAGER))
def eager(request):
    """For a test whose Python code must run in every step."""
    return EAGER[request.param][1]()


@pytest.fixture(autouse=True)
def nothing_instrumented_afterwards():
    yield
    for registry in Registry.instances:
        for model_id in list(registry):
            registry.remove(model_id)
    autosave.close_stopped()
