"""User-facing exceptions. Each message names the cause and the remedy."""

from importlib import import_module
from types import ModuleType


class EadrmError(Exception):
    """A failure that the command line reports in one message, without a traceback."""


class InputError(EadrmError, ValueError):
    """Invalid input data."""


class SettingsError(InputError):
    """An unknown, invalid or contradictory setting. The command line reports it as a usage error."""


class StoreError(EadrmError):
    """A store that cannot be read, written or resumed."""


class ClusterError(EadrmError):
    """A cluster that cannot be reached or cannot run the fit."""


class MissingExtraError(EadrmError, ImportError):
    """An optional dependency that is not installed."""


def import_optional_dependency(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise a MissingExtraError with the command that installs `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f'This needs {module}, which is not installed. In a clone of eadrm_dist, run: pip install ".[{extra}]"'
        ) from error
