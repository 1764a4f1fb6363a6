"""Exceptions and warnings."""

import inspect
import warnings


class Error(Exception):
    """The base of colfeed's exceptions. For bad input, the attributes say where it is."""

    file: str | None = None
    line: int | None = None
    column: str | None = None


class SqlError(Error):
    """The query cannot be parsed or planned."""


class DataError(Error, ValueError):
    """The input holds something that the query cannot use."""


class IoError(Error, OSError):
    """A file cannot be read or written."""


class SettingError(Error, ValueError):
    """A setting is out of range, or does not go with another."""


class DeviceError(Error, RuntimeError):
    """A device is absent or has failed."""


class ColfeedWarning(UserWarning):
    """Something in the query or the data deserves a look."""


def warn(message: str) -> None:
    """Issues a `ColfeedWarning` that points at the line that called into colfeed."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__package__") == __package__:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, ColfeedWarning, stacklevel=level)
