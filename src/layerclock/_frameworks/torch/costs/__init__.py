"""`costs=True`. `counter` picks a step, `op_log` lists its ops, and `recording` adds them up."""
