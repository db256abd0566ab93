"""Imports the apps that MOD:APP arguments name."""

import functools
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from msgflow.core.errors import ConfigError, MsgflowError

if TYPE_CHECKING:
    from msgflow.core.spec import AppSpec


def load_apps(references: Iterable[str]) -> list["AppSpec"]:
    """For a command that prints a result, which whatever a module prints as it is imported would spoil."""
    with redirect_stdout(sys.stderr):
        return import_apps(references)


def import_apps(references: Iterable[str]) -> list["AppSpec"]:
    """Each app once."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return list(dict.fromkeys(map(_import_app, references)))


def _import_app(reference: str) -> "AppSpec":
    from msgflow.app import App, spec_of

    path, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*path.split("."), *name.split("."))) or path.endswith(".py"):
        raise click.UsageError(f"{reference!r} is not MOD:APP. For the variable `app` in shop/apps.py: shop.apps:app.")
    try:
        module = pkgutil.resolve_name(f"{path}:")
    except MsgflowError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{path}.".startswith(f"{error.name}."):
            raise ConfigError(f"There is no module {path!r}. Run this from your project's folder.") from None
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        raise ConfigError(f"Importing {path!r} failed{where}: {type(error).__name__}: {error}") from None
    app = functools.reduce(lambda parent, part: getattr(parent, part, None), name.split("."), module)
    if not isinstance(app, App):
        found = [f"{path}:{variable}" for variable, value in vars(module).items() if isinstance(value, App)]
        remedy = f"Try {' or '.join(found)}." if found else f'Declare one there: {name} = App("name").'
        raise ConfigError(f"The module {path!r} has no App named {name!r}. {remedy}")
    return spec_of(app)
