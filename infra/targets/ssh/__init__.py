"""Nodes that are reached over SSH, and the `ssh` target: hosts that the user owns."""
