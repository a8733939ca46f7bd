"""`time_layer` and `sweep` on JAX."""
