"""Installs NVIDIA drivers: reads a node's facts, plans from them, acts, and reads them again."""
