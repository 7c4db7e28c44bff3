"""Defines the Prefect flows. `train` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpuflow.flows.training import train

__all__ = ["train"]


def __getattr__(name: str) -> Any:
    # Imported late, so that a command can have a server starting while the stages are imported.
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from gpuflow.flows.training import train

    return train
