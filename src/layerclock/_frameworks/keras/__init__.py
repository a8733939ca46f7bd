"""What Keras is on any backend: its layers, `fit`, callbacks and phases. It imports no backend."""
