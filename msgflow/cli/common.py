"""What the commands share: options, exit codes, the connection to AWS and the question before a change."""

import functools
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import click

from msgflow.cli.display import note
from msgflow.core.environment import changed_environment
from msgflow.core.errors import MsgflowError
from msgflow.core.text import printable

if TYPE_CHECKING:
    from msgflow.aws.clients import BlockingAws

FAILED, INCOMPLETE, INTERRUPTED = 1, 3, 130  # These are exit codes. click gives 2 for wrong usage.

Command = Callable[..., None]


def stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator for several, listed as they would be written above a function."""
    return lambda command: functools.reduce(lambda inner, decorate: decorate(inner), reversed(decorators), command)


_shared = stacked(
    click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line."),
    click.option("--profile", metavar="NAME", help="The AWS profile."),
    click.option("--region", metavar="NAME", help="The AWS region."),
    click.option("--endpoint-url", metavar="URL", help="Call this URL instead of AWS."),
)
yes_option = click.option("--yes", is_flag=True, help="Do not ask first. Needed off a terminal.")
apps_argument = click.argument("apps", metavar="MOD:APP...", nargs=-1, required=True)


def example(*commands: str) -> str:
    """Format example commands as a click `epilog`."""
    return "\b\nExample:\n" + "\n".join(f"  {command}" for command in commands)


def shared_options(command: Command) -> Command:
    """The innermost decorator of every command, which must take `as_json`. A MsgflowError ends it in one line."""

    @functools.wraps(command)
    def run(profile: str | None, region: str | None, endpoint_url: str | None, **arguments: Any) -> None:
        with as_exit_codes(), changed_environment(_aws_variables(profile, region, endpoint_url)):
            command(**arguments)

    return _shared(run)


@contextmanager
def as_exit_codes() -> Iterator[None]:
    try:
        yield
    except MsgflowError as error:
        raise click.ClickException(printable(str(error), keep="\n")) from None
    except KeyboardInterrupt:
        note("Interrupted.")
        sys.exit(INTERRUPTED)


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM and a closed terminal act as Ctrl-C does, so that a pass over a DLQ hands back what it hides."""
    numbers = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]
    caught = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _aws_variables(profile: str | None, region: str | None, endpoint_url: str | None) -> dict[str, str | None]:
    """The options act through the environment, so that stores and the handlers' own clients follow them too."""
    variables: dict[str, str | None] = {}
    if profile:
        # The SDK prefers these to AWS_PROFILE, so they would silently select another account.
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


def connect() -> "BlockingAws":
    """Clients that close when the command ends."""
    from msgflow.aws.clients import BlockingAws

    aws = BlockingAws()
    click.get_current_context().call_on_close(aws.close)
    return aws


def confirm(aws: "BlockingAws", action: str, names: Mapping[str, str], *, yes: bool) -> None:
    """Show the account and the resolved `names` by label, then ask "`action`?" unless `yes`."""
    from msgflow.ops.identity import account_name

    rows = {"Account": account_name(aws), **names}
    width = max(map(len, rows))
    for label, value in rows.items():
        note(f"{label:<{width}}  {value}")
    if yes:
        return
    if not sys.stdin.isatty():
        raise click.UsageError("There is no terminal to ask on, so nothing was changed. Add --yes to go ahead.")
    click.confirm(f"{printable(action)}?", abort=True, err=True)
