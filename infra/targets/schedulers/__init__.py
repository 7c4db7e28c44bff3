"""The targets to which gpuflow hands a job, and which find the machines themselves."""
