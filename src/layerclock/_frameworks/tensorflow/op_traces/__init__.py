"""`layerclock.ops`: the ops in each layer, from a trace of TensorFlow's profiler."""
