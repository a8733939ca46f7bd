"""PyTorch. No module and no tensor is touched.

A hook on `Module.__call__` follows the forward pass (`hooks`), and each thread's cursor notes which
autograd nodes were made where (`tracker`). A backward pass returns to those places node by node
(`backward`). `phases` and `optimizers` follow the rest of the loop.
"""
