"""All that is the same for every framework while a model runs.

A framework reports the `scopes` that the program enters and leaves. `attribution` decides who pays
there, `positions` which step that is, `stamps` what must be recorded, and a `tracker` records it.
"""
