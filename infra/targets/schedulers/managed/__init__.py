"""Implements what managed platforms share. Each adds its request, its checks and its account."""
