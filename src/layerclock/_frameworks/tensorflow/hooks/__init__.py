"""Follow the program into layers, phases, gradients and replicas, eagerly or while it is traced."""
