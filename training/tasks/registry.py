"""Maps each `train.task` to its code."""

from .base import Task
from .classification import Classification
from .regression import Regression

TASKS: dict[str, Task] = {"classification": Classification(), "regression": Regression()}
