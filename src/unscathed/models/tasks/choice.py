"""The task that the arguments `task` and `measure` ask for."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from unscathed.data.source import Source
from unscathed.models.tasks.classification import Agreement, Classification
from unscathed.models.tasks.measure import Measure
from unscathed.models.tasks.regression import Regression
from unscathed.models.tasks.task import Task
from unscathed.support.errors import InputError, check_choice

TASKS = {"classification": Classification, "regression": Regression, "agreement": Agreement}
TaskLike = str | Task | None
MeasureLike = Callable[[np.ndarray, np.ndarray], float] | Measure | None


def as_task(data: Source, task: TaskLike = None, measure: MeasureLike = None) -> Task:
    """By default, classification for data with targets, and agreement for data without."""
    if isinstance(task, str):
        check_choice("task", task, TASKS)
        task = TASKS[task]()
    if not isinstance(task, Task | None):
        raise InputError(f"task must be one of {', '.join(TASKS)} or an instance of us.Task, not {task!r}.")
    if measure is None:
        return task or (Classification() if data.has_targets else Agreement())
    own = measure if isinstance(measure, Measure) else Measure(measure, greater_is_better=None)
    return replace(own, task=task) if task else own
