"""TensorFlow, with Keras or `tf.Module` on top.

`hooks` note which layer each op, and each op's gradient, belongs to. In eager mode that is when the
clock is read. A traced function instead runs as a copy with `markers` between its layers.
"""
