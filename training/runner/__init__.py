"""The runner: all that happens on a node after its checks, the same on every target.

The first node leads (leader.py), and every node does what it asks (worker.py). The runner needs
only the standard library.
"""
