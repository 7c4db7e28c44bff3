"""Keeps model versions, promotes them through the gate, and applies retention."""
