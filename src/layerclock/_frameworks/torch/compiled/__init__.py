"""`torch.compile`. Markers go in after Inductor has fused and scheduled, so they change no kernel.

When Dynamo has traced a graph, `outline` lists its module calls and `labels` each op with one. When
Inductor writes the program, `kernel_ops` reads each kernel's labels, and `markers` go where those
change. Blocks share compiled code, so only as it runs does `graphs` find which modules are meant.
`binding` then says who pays, and `programs` writes the stamps.

For `costs=True`, a program also holds its `op_table`, which `counting` hands on in a counted step.
"""
