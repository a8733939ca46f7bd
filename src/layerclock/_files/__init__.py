"""Profiles on disk: our own format, and saving in any format without losing the old file."""
