"""The `layerclock` command. Those that work on saved profiles load no framework."""
