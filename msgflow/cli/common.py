"""What every command shares: options, app loading, confirmation, output and exit codes.

`msgflow --help` imports this module and every command's, so they import the rest of msgflow only when they run.
"""

import functools
import json
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from msgflow.core.errors import ConfigError, MsgflowError
from msgflow.core.text import printable

if TYPE_CHECKING:
    from msgflow.aws.clients import BlockingAws
    from msgflow.core.spec import AppSpec

FAILED, USAGE, INCOMPLETE, INTERRUPTED = 1, 2, 3, 130

_SHARED = (
    click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line."),
    click.option("--profile", metavar="NAME", help="The AWS profile."),
    click.option("--region", metavar="NAME", help="The AWS region."),
    click.option("--endpoint-url", metavar="URL", help="Call this URL instead of AWS."),
)
yes_option = click.option("--yes", is_flag=True, help="Do not ask first. Needed off a terminal.")
apps_argument = click.argument("apps", metavar="MOD:APP...", nargs=-1, required=True)


def example(*commands: str) -> str:
    """A command's `epilog`."""
    return "\b\nExample:\n" + "\n".join(f"  {command}" for command in commands)


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """The innermost decorator of every command, which must take `as_json`. A MsgflowError ends it in one line."""

    @functools.wraps(command)
    def run(profile: str | None, region: str | None, endpoint_url: str | None, **arguments: Any) -> None:
        try:
            with environment(_aws_variables(profile, region, endpoint_url)):
                command(**arguments)
        except MsgflowError as error:
            raise click.ClickException(printable(str(error), keep="\n")) from None
        except KeyboardInterrupt:
            note("Interrupted.")
            sys.exit(INTERRUPTED)

    return functools.reduce(lambda wrapped, option: option(wrapped), reversed(_SHARED), run)


def _aws_variables(profile: str | None, region: str | None, endpoint_url: str | None) -> dict[str, str | None]:
    """The options act through the environment, so that stores and the handlers' own clients follow them too."""
    variables: dict[str, str | None] = {}
    if profile:
        # To the SDK these outrank AWS_PROFILE, and would silently select another account.
        outranking = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_WEB_IDENTITY_TOKEN_FILE")
        variables |= dict.fromkeys(outranking) | dict.fromkeys(("AWS_PROFILE", "AWS_DEFAULT_PROFILE"), profile)
    if region:
        variables |= dict.fromkeys(("AWS_REGION", "AWS_DEFAULT_REGION"), region)
    if endpoint_url is not None:
        if not endpoint_url.startswith(("http://", "https://")):
            raise click.BadParameter("it must start with http:// or https://.", param_hint="--endpoint-url")
        variables |= dict.fromkeys(name for name in os.environ if name.startswith("AWS_ENDPOINT_URL_"))
        variables |= {"AWS_ENDPOINT_URL": endpoint_url, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false"}
    return variables


@contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables, or with None unset them, for the length of a block."""

    def put(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    saved = {name: os.environ.get(name) for name in variables}
    put(variables)
    try:
        yield
    finally:
        put(saved)


def load_apps(references: Iterable[str]) -> list["AppSpec"]:
    """The apps that MOD:APP arguments name, each once."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    return list(dict.fromkeys(map(_load_app, references)))


def _load_app(reference: str) -> "AppSpec":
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


def connect() -> "BlockingAws":
    """Clients that close when the command ends."""
    from msgflow.aws.clients import BlockingAws

    aws = BlockingAws()
    click.get_current_context().call_on_close(aws.close)
    return aws


def confirm(aws: "BlockingAws", action: str, names: Mapping[str, str], *, yes: bool) -> None:
    """Show the account and the resolved `names` by label, then ask "`action`?" unless `yes`."""
    from msgflow.aws.clients import run_blocking
    from msgflow.aws.directory import Directory

    _, account = run_blocking(Directory(aws).account())
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    rows = {"Account": f"{account} in {run_blocking(aws.region())}" + (f", at {endpoint}" if endpoint else ""), **names}
    width = max(map(len, rows))
    for label, value in rows.items():
        note(f"{label:<{width}}  {value}")
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask on, so nothing was changed. Add --yes to go ahead.")
    click.confirm(f"{printable(action)}?", abort=True, err=True)


def say(text: str = "") -> None:
    """One line of the result. Control characters are shown as escapes."""
    click.echo(printable(text))


def note(text: str = "") -> None:
    """One line on standard error, which leaves the result fit for a pipe."""
    click.echo(printable(text), err=True)


def say_json(value: object) -> None:
    click.echo(json.dumps(value))
