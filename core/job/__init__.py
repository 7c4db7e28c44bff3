"""Defines the job file's schema, reads job files, and reports their mistakes."""
