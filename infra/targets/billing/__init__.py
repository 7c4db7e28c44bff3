"""Prices, deadlines and sweeps by tag, for the targets of either kind that cost money."""
