"""Jobs, the store and run records. The names exported here are public."""

from gpuflow.core.errors import BadInput, GpuflowError
from gpuflow.core.job.schema import Job
from gpuflow.core.result import RunResult

__all__ = ["BadInput", "GpuflowError", "Job", "RunResult"]
