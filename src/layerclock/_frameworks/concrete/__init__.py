"""A PyTorch module that Concrete ML compiles to FHE.

While the module is compiled, `scopes` learns which module made each ONNX node, and `compiling` puts
a trace message wherever the circuit's work passes to another module. When the circuit runs, a small
library turns those messages into records (`runs`).
"""
