"""Reads a cloud's errors for what to do next."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from gpuflow.core.errors import GpuflowError, NoCapacity, TryAgain
from gpuflow.core.renewal import renewal_for

_NETWORK = (
    "connection reset|connection refused|i/o timeout|TLS handshake timeout|no such host"
    "|unexpected EOF|error reading from server"
)
_SHOWN_LINES = 8


class Denied(GpuflowError):
    """The credentials are missing, have expired, or do not allow it."""


@dataclass(frozen=True)
class ErrorTable:
    """A vendor's errors by kind, as patterns that match whole codes, as one may contain another."""

    denied: str
    no_capacity: str
    over_quota: str
    transient: str
    # What to do about `denied`.
    remedy: str
    # What the account rules out, with the remedy for each.
    ruled_out: dict[str, str] = field(default_factory=dict)

    def classify(self, where: str, said: str, otherwise: type[GpuflowError]) -> GpuflowError:
        def has(pattern: str) -> bool:
            return re.search(rf"(?<![A-Za-z_])(?:{pattern})(?![A-Za-z_])", said) is not None

        shown = "\n".join(said.splitlines()[:_SHOWN_LINES])
        for pattern, remedy in self.ruled_out.items():
            if has(pattern):
                return GpuflowError(f"{where} cannot be used: {shown}\n{remedy}")
        if renewal := renewal_for(said):
            return Denied(f"{where} refused access: {shown}\n{renewal}")
        if has(self.denied):
            return Denied(f"{where} refused access: {shown}\n{self.remedy}")
        # Before `transient`, as OCI reports a lack of capacity as a server error.
        if has(self.no_capacity):
            return NoCapacity(f"{where} has no capacity: {shown}")
        if has(self.over_quota):
            return NoCapacity(f"{where} is over your quota: {shown}")
        kind = TryAgain if has(f"{self.transient}|{_NETWORK}") else otherwise
        return kind(f"{where} failed: {shown}")


def diagnostics(output: str) -> str:
    """Extract the errors from Pulumi's output, each once."""
    section = output.partition("\nDiagnostics:\n")[2].partition("\nResources:")[0]
    lines = [line.strip() for line in (section or output).splitlines()]
    if not section:
        errors = [index for index, line in enumerate(lines) if "error:" in line.lower()]
        lines = lines[errors[0] :] if errors else lines[-_SHOWN_LINES:]
    noise = re.compile(
        r"|[\w:/]+ \(.*\):|warning: .*|error: (update failed|1 error occurred:)|Duration: .*"
    )
    return "\n".join(dict.fromkeys(line for line in lines if not noise.fullmatch(line)))
