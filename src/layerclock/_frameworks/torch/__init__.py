"""PyTorch. No module and no tensor is touched.

A hook on `Module.__call__` follows the forward pass (`hooks`), and notes which autograd nodes were
made where (`node_owners`). When a backward pass starts, its nodes get hooks that return to the same
layers (`backward`).
"""
