"""Implements the `gpuflow` command. Each subcommand imports its heavy modules only when it runs."""
