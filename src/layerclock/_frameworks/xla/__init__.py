"""Put markers between the kernels of a program that XLA has already fused and scheduled.

A framework describes what it handed to XLA as a `source.Source`, and labels each op's name. When
XLA has scheduled the program, `marking` runs the rest on it: `hlo` reads it, `graph` looks inside
its kernels, `owners` finds the source of each op, `regrouping` orders the kernels for a CPU,
and `custom_calls` adds the markers.
"""
