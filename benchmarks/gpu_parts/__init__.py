"""The parts of `gpu.py`. Each is a function of a `Check`, and has a line in its `PARTS`."""
