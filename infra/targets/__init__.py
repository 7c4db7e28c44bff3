"""Implements the places where a job runs. base.py has the protocol, and each target a folder."""
