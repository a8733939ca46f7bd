import pytest
import torch

from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.torch.tracker import thread


@pytest.fixture(autouse=True)
def untouched_afterwards():
    call = torch.nn.Module.__call__
    torch.manual_seed(0)
    yield
    left_inside = [each for each in thread.tracker.positions if not each.session.stopped]
    for scope in thread.tracker.open_scopes[:1]:
        scope.close()
    for model_id in list(sessions):
        sessions.remove(model_id)
    assert torch.nn.Module.__call__ is call
    assert not left_inside
