"""Keeps a run's record, lease, log, budget and cluster."""
