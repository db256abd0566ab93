import os
import time
from contextlib import ExitStack

import boto3
import pytest

from tests.real_aws.account import OPT_IN, Account

# Read during collection, before the session replaces them with dummies.
CALLERS = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


@pytest.fixture
def account(request, monkeypatch):
    """Local AWS, or with the opt-in the account that it names."""
    if wanted := os.environ.get(OPT_IN):
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            monkeypatch.delenv(name)
        for name, value in CALLERS.items():
            monkeypatch.setenv(name, value)
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))  # botocore overlooks that variable.
        client, wait, patience = session.client, time.sleep, 30
        if (actual := client("sts").get_caller_identity()["Account"]) != wanted:
            pytest.exit(f"{OPT_IN} is {wanted}, but the credentials belong to {actual}. Nothing was created.", 2)
    else:
        local = request.getfixturevalue("aws")
        client, wait, patience = local.client, local.skip, 0
    with ExitStack() as cleanup:
        yield Account(client, wait, cleanup, patience=patience)
