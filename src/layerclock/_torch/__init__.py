"""The adapter for PyTorch, and for fastai on top of it.

No module and no tensor is touched. A hook on `Module.__call__` moves a `walker` through the forward
pass, and the walker notes which autograd nodes were made where. When a backward pass starts, its
nodes get hooks that take the walker to the same places (`backward`).
"""
