"""`msgflow infra`: templates, and the live account against the declarations."""

import json
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import click

from msgflow.cli.common import (
    FAILED,
    INCOMPLETE,
    apps_argument,
    confirm,
    connect,
    example,
    shared_options,
    stacked,
    yes_option,
)
from msgflow.cli.display import note, say, say_json
from msgflow.cli.loading import load_apps
from msgflow.core.text import counted

if TYPE_CHECKING:
    from msgflow.deploy.account import Finding
    from msgflow.deploy.plan import Plan
    from msgflow.deploy.stack import Stack

_template_options = stacked(
    apps_argument,
    click.option("--kms-key", metavar="ARN", help="Encrypt with this key of yours."),
    click.option("--tag", "tags", metavar="K=V", multiple=True, help="Tag the resources. May be repeated."),
    shared_options,
)


@click.group(epilog=example("msgflow infra apply shop.apps:app", "msgflow infra terraform shop.apps:app"))
def infra() -> None:
    """Create the apps' resources, or print a template for them."""


@infra.command(epilog=example("msgflow infra cloudformation shop.apps:app --tag team=shop > stack.json"))
@_template_options
def cloudformation(apps: Sequence[str], kms_key: str | None, tags: Sequence[str], as_json: bool) -> None:
    """Print a CloudFormation template. Nothing calls AWS."""
    from msgflow.deploy.cloudformation import cloudformation

    _print(cloudformation(_stack(apps, kms_key, tags)), as_json)


@infra.command(epilog=example("msgflow infra terraform shop.apps:app > shop/main.tf.json"))
@_template_options
def terraform(apps: Sequence[str], kms_key: str | None, tags: Sequence[str], as_json: bool) -> None:
    """Print a Terraform module, to save as a .tf.json file. Nothing calls AWS."""
    from msgflow.deploy.terraform import terraform

    _print(terraform(_stack(apps, kms_key, tags)), as_json)


@infra.command(epilog=example("MSGFLOW_PREFIX=staging- msgflow infra apply shop.apps:app"))
@apps_argument
@yes_option
@shared_options
def apply(apps: Sequence[str], yes: bool, as_json: bool) -> None:
    """Create and update the apps' resources. It never deletes.

    Alarms, IAM policies and Lambda's wiring are left to the templates.
    """
    from msgflow.deploy.account import TargetAccount
    from msgflow.deploy.apply import carry_out, refuse_blockers, survey

    plan, aws = _plan(apps), connect()
    findings = survey(plan, TargetAccount(aws))
    refuse_blockers(findings)
    if changes := [finding for finding in findings if finding.calls]:
        confirm(aws, "Make these changes", {f"{n}.": str(each) for n, each in enumerate(changes, 1)}, yes=yes)
        carry_out(changes, aws)
    _report(findings if as_json else [finding for finding in findings if not finding.calls], as_json)
    if not as_json:
        say(f"Made {counted(len(changes), 'change')}." if changes else "Nothing to change.")
    if any(finding.kind == "problem" for finding in findings):
        sys.exit(INCOMPLETE)


@infra.command(epilog=example("msgflow infra check shop.apps:app"))
@apps_argument
@shared_options
def check(apps: Sequence[str], as_json: bool) -> None:
    """Report drift and dangerous settings, and exit with 1 if there are any. It changes nothing."""
    from msgflow.deploy.account import TargetAccount
    from msgflow.deploy.apply import check

    findings = check(_plan(apps), TargetAccount(connect()))
    _report(findings, as_json)
    if not as_json and any(finding.calls for finding in findings):
        say("To make these changes, deploy the template again or run `msgflow infra apply`.")
    if any(finding.kind != "unchecked" for finding in findings):
        sys.exit(FAILED)
    if not as_json:
        say("No drift and no dangerous setting was found.")


def _plan(apps: Sequence[str]) -> "Plan":
    from msgflow.deploy.plan import plan_for

    specs = load_apps(apps)
    any_handlers = any(spec.handlers for spec in specs)
    for spec in specs:
        # Beside its readers, an app that declares nothing but what it publishes is taken to be complete.
        only_publishes = any_handlers and spec.publishes and not (spec.store or spec.lifespan or spec.middleware)
        if not spec.handlers and not only_publishes:
            note(
                f"Warning: the app {spec.name!r} has no handlers, so no queue is planned for it. Unless it only "
                "publishes, import its handlers' modules from the module that MOD:APP names."
            )
    return plan_for(specs)


def _stack(apps: Sequence[str], kms_key: str | None, tags: Sequence[str]) -> "Stack":
    from msgflow.deploy.stack import Stack

    pairs = [tag.partition("=") for tag in tags]
    if not all(equals for _, equals, _ in pairs):
        raise click.BadParameter("write it as KEY=VALUE.", param_hint="--tag")
    return Stack(_plan(apps), kms_key, {key: value for key, _, value in pairs})


def _print(template: Mapping[str, object], as_json: bool) -> None:
    click.echo(json.dumps(template, indent=None if as_json else 2))


def _report(findings: Sequence["Finding"], as_json: bool) -> None:
    for finding in findings:
        if as_json:
            say_json({"kind": finding.kind, "resource": finding.resource, "detail": finding.detail})
        else:
            say(str(finding))
