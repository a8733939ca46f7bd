"""Copy a traced function, putting markers where its ops change from one layer to another.

`library` finds the definitions, `dataflow` turns one into a graph, `analysis` finds the ops that do
work, `schedule` sorts those into segments, `edges` holds each segment between two markers, and
`weaver` runs all that on a function and on its branches and loop bodies.
"""
