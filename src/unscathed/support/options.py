"""Settings written as text: `name=value`."""

import json
from collections.abc import Iterable
from typing import Any

from unscathed.support.errors import InputError, check_choice


def parse_settings(pairs: Iterable[str], known: Iterable[str] | None, what: str) -> dict[str, Any]:
    """Read `name=value` pairs. A value is JSON where it can be, and text otherwise."""
    names = None if known is None else list(known)
    settings = {}
    for pair in pairs:
        name, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise InputError(f'write each {what} as name=value, not "{pair}".')
        owner, dot, name = name.rpartition(".")
        name = owner + dot + name.replace("-", "_")
        if names is not None:
            check_choice(what, name, names)
        settings[name] = _value(text)
    return settings


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
