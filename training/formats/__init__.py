"""Defines the files that the controller and the nodes exchange. Nothing here imports torch."""
