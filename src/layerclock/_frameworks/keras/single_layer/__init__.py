"""Run one layer alone, for `time_layer` and `sweep`."""
