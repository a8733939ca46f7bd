"""JAX, with Flax, Equinox or Keras on top.

While JAX traces, each call of a layer leaves a label on the ops in it (`labels.py`). A jitted
function with such labels then runs as a private copy (`programs.py`), which `_frameworks/xla` marks
once XLA has fused it. Dispatch is asynchronous, so what Python has to record goes through the
device's queue too (`tracker.py`).
"""
