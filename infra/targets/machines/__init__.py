"""Implements the targets whose machines gpuflow logs in to, sets up and reboots."""
