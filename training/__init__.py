"""Holds the code that runs on the nodes.

It is shipped under another name, so imports are relative.
"""
