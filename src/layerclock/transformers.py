"""Time a run under Hugging Face's `Trainer`.

>>> Trainer(model, args, callbacks=[layerclock.transformers.Callback()], ...).train()
"""

from layerclock._frameworks.dispatch import PYTORCH as _PYTORCH

_PYTORCH.load()

from layerclock._frameworks.torch.trainers.transformers import Callback  # noqa: E402

__all__ = ["Callback"]
