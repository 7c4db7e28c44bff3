"""Implements the built-in trainer, which runs as one process per rank."""
