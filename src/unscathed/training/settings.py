"""A trainer's settings as dataclass fields that know which values they take. A default of None allows None."""

from collections.abc import Callable
from dataclasses import field, fields, is_dataclass
from math import inf
from typing import Any

from unscathed.support.errors import check_choice, check_count, check_number


def _setting(default: Any, check: Callable[[str, Any], None]) -> Any:
    return field(default=default, metadata={"check": check})


def count(default: int | None, low: int = 1, high: float = inf) -> Any:
    return _setting(default, lambda name, value: check_count(name, value, low, high))


def number(default: float | None, low: float = 0, high: float = 1) -> Any:
    return _setting(default, lambda name, value: check_number(name, value, low, high))


def choice(default: Any, *others: Any) -> Any:
    return _setting(default, lambda name, value: check_choice(f"value of {name}", value, (default, *others)))


def check_settings(trainer: Any) -> None:
    for each in fields(trainer) if is_dataclass(trainer) else ():
        value = getattr(trainer, each.name)
        if "check" in each.metadata and not (value is None and each.default is None):
            each.metadata["check"](each.name, value)
