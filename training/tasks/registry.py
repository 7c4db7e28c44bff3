"""Maps each `train.task` to its code."""

from .base import Task
from .classification import Classification
from .regression import Regression
from .sft import Sft

TASKS: dict[str, Task] = {
    "classification": Classification(),
    "regression": Regression(),
    "sft": Sft(),
}
