"""Time a fastai learner. Importing this adds `Learner.to_my_profile`.

>>> learner.to_my_profile().fit(2)
>>> learner.my_profile.print_stats()
>>> print(learner.my_profile.profile)
"""

from typing import Any

from layerclock._frameworks.dispatch import FASTAI as _FASTAI

_framework: Any = _FASTAI.load()

from fastai.learner import Learner as _Learner  # noqa: E402

from layerclock._frameworks.torch.fastai.callback import ProfileCallback  # noqa: E402

__all__ = ["ProfileCallback"]


def _to_my_profile(learner: Any, reset: bool = False) -> Any:
    """Add a `ProfileCallback` as `learner.my_profile`, unless there is one. Return the learner.

    With `reset`, the statistics are cleared as each fit starts.
    """
    _framework.attach(learner).reset = reset
    return learner


_Learner.to_my_profile = _to_my_profile
