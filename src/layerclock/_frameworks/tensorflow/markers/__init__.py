"""Run a traced function as a copy that has markers where its ops change from one layer to another.

`function_calls` swaps the copy in. `library` finds the definitions, `dataflow` turns one into a
graph, and `analysis` finds the ops that do work. `replicas` and `schedule` sort those into
segments, and `edges` holds each segment between two markers. `insertion` runs all that on a
function and on its branches and loop bodies.
"""
