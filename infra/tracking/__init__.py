"""Sends a run to MLflow: its curve as it trains, and the rest when it is over."""
