"""The opt-in itself, with local AWS in the place of an account."""

import os
import subprocess
import sys

from tests.real_aws.account import OPT_IN
from tests.support.workers import ROOT


def run_in(account_id):
    chosen = "tests/real_aws", "-k", "cannot_subscribe or item_takes"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *chosen]
    assert os.environ["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
    environ = {name: value for name, value in os.environ.items() if name != "AWS_DEFAULT_REGION"}  # AWS_REGION will do.
    return subprocess.run(command, cwd=ROOT, env=environ | {OPT_IN: account_id}, capture_output=True, text=True)


def test_the_opt_in_uses_the_callers_account_and_leaves_nothing_in_it(aws):
    result = run_in(aws.client("sts").get_caller_identity()["Account"])

    assert result.returncode == 0, result.stdout
    assert all(aws.calls[call] for call in ("sqs:CreateQueue", "sns:CreateTopic", "dynamodb:CreateTable"))
    assert not aws.client("sqs").list_queues().get("QueueUrls")
    assert aws.client("sns").list_topics()["Topics"] == aws.client("dynamodb").list_tables()["TableNames"] == []


def test_the_opt_in_creates_nothing_in_an_account_that_it_does_not_name(aws):
    result = run_in("999999999999")

    assert result.returncode == 2 and "Nothing was created" in result.stdout
    assert list(aws.calls) == ["sts:GetCallerIdentity"]
