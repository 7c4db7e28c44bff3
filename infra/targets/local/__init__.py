"""The `local` target: nodes are folders and processes on this machine."""
