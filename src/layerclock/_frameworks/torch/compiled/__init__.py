"""`torch.compile`. Markers go in after Inductor has fused and scheduled, so its kernels stay as they are.

When Dynamo has traced a graph, `outline` lists the module calls in it, and `labels` each op with
its place among those. When Inductor writes the program, `kernel_ops` reads the labels of each kernel,
and a marker goes wherever they change. Blocks share compiled code, so only when it runs does
`graphs` find which modules are meant, and `programs` write their stamps.
"""
