"""Implements the runner, which does all work on a node in the same way on every target.

The first node leads (leader.py), and every node does what it asks (worker.py). The runner needs
only the standard library.
"""
