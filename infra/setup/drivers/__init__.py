"""NVIDIA drivers: read a node's facts, plan from them, act, and read them again."""
