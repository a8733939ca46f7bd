"""Time a run under Lightning.

>>> L.Trainer(callbacks=[layerclock.lightning.Callback()]).fit(model, loader)
"""

from layerclock._frameworks.dispatch import PYTORCH as _PYTORCH

_PYTORCH.load()

from layerclock._frameworks.torch.trainers.lightning import Callback  # noqa: E402

__all__ = ["Callback"]
