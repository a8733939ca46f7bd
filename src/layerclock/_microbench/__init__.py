"""One layer alone, and sweeps. A framework only supplies the `Bench` that runs a layer."""
