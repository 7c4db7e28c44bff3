"""Where a job runs. base.py has the protocol, and each target has a folder."""
