"""The adapter for Keras on TensorFlow.

Hooks never touch a tensor. They only note which layer each op, and each op's gradient, belongs to
(`keras_hooks`, `gradient_hooks`, `cursor`). In eager mode that is when the clock is read. A traced
function is instead run as a twin (`twins`), a copy with markers woven between its layers (`weave`).
"""
