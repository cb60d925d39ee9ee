"""The one error that bad input raises, and checks that word it well."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from numbers import Integral, Real
from types import ModuleType
from typing import Any


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy."""


def listing(names: Iterable[object], most: int = 20) -> str:
    """Names joined by commas, cut short where there are many."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def unknown(what: str, name: object, known: Iterable[object]) -> InputError:
    """The error for a name that is not among `known`, with the nearest match."""
    choices = [str(choice) for choice in known]
    near = get_close_matches(str(name), choices, n=1)
    hint = f' Did you mean "{near[0]}"?' if near else ""
    return InputError(f'unknown {what} "{name}".{hint} Choose from: {listing(choices) or "none"}.')


def check_choice(what: str, value: object, known: Iterable[object]) -> None:
    choices = list(known)
    if value not in choices:
        raise unknown(what, value, choices)


def check_number(name: str, value: Any, low: float, high: float, *, whole: bool = False) -> None:
    """Refuse anything but a number from `low` to `high`, both included."""
    kind: type = Integral if whole else Real
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        span = f"of at least {low:,}" if high == float("inf") else f"from {low:,} to {high:,}"
        raise InputError(f"{name} must be a {'whole ' if whole else ''}number {span}, not {value!r}.")


def check_count(name: str, value: Any, low: int = 1, high: float = float("inf")) -> None:
    check_number(name, value, low, high, whole=True)


@contextmanager
def reading(source: object, what: str) -> Iterator[None]:
    """Turn whatever a damaged file makes a parser raise into one message that names the file."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    except Exception as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).strip().rstrip(".")
        raise InputError(f"{source} is not a readable {what}: {cause}.") from error


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        raise InputError(f'this needs the "{extra}" extra. In a checkout, run: pip install ".[{extra}]"') from error
