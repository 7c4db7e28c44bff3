"""The built-in trainer: one process per rank."""
