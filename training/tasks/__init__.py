"""Defines what a model learns to do. Each task is a folder here, and a line in `registry.py`."""
