import pytest
import torch

from layerclock._frameworks.torch import adapter
from layerclock._frameworks.torch.walker import sessions, thread


@pytest.fixture(autouse=True)
def untouched_afterwards():
    call = torch.nn.Module.__call__
    torch.manual_seed(0)
    yield
    left_inside = [walker for walker in thread.walkers if not walker.session.stopped]
    for model_id in list(sessions):
        adapter._forget(model_id)
    assert torch.nn.Module.__call__ is call
    assert not left_inside
