"""Implements what all clouds share. Each adds its program, catalog, error table and account."""
