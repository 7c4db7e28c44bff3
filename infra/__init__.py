"""Implements the targets where a job runs, and the stages that act on its nodes."""
