"""Plays whole runs with faults, in milliseconds: the real lifecycle code, in a world in memory.

Real: the stages, leases, recovery, teardown, the reaper and the watchdog, the gate, a cloud's and
a platform's target with their links and relay, and the runner's fence, reports and checkpoints.
Modelled: time, processes, Prefect's retries, the store, the vendor, SSH, set-up and training.
"""
