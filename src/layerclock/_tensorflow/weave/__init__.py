"""Copy a traced function, putting markers where its ops change from one layer to another.

`library` finds the definitions, `dataflow` turns one into a graph, and `analysis` finds the ops
that do work. `lanes` and `schedule` sort those into segments, and `edges` holds each segment
between two markers. `weaver` runs all that on a function and on its branches and loop bodies.
"""
