"""Nodes: running commands and copying files, on this machine or over SSH."""
