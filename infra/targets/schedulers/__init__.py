"""Implements the targets to which gpuflow hands a job, and which find the machines themselves."""
