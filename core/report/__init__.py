"""Presents a run's outcome to people, in a sentence and as a page."""
