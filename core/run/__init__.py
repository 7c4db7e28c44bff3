"""A run: its record, lease, log, budget and cluster."""
