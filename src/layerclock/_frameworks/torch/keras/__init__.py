"""Keras 3 on PyTorch. `_frameworks/keras/` has its layers and its `fit`; this has the hooks.

`layer_hooks` follow a layer from where Keras's own `__call__` begins, `step_hooks` follow the
trainer, and `phase_hooks` the losses, metrics and optimizers. The backward pass is PyTorch's.
"""
