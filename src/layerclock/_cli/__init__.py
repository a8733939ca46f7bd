"""The `layerclock` command. Only `run` and `model` load a framework."""
