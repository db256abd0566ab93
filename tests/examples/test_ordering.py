import importlib
import subprocess
import sys

import pytest

from examples.ordering.__main__ import NAMES
from msgflow.testing import Sandbox, explore
from tests.support.workers import ROOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:explore used its budget")


@pytest.fixture(params=NAMES)
def example(request):
    return importlib.import_module(f"examples.ordering.{request.param}")


def test_the_naive_handler_goes_wrong(example):
    with pytest.raises(AssertionError, match="This run fails"):
        explore(example.naive, example.messages, example.check)


def test_ours_goes_right(example):
    assert explore(example.app, example.messages, example.check, budget=200).runs > 5


@pytest.mark.parametrize("name", NAMES)
def test_it_runs_with_real_workers(name):
    command = [sys.executable, "-m", "examples.ordering", name]
    assert subprocess.check_output(command, cwd=ROOT, text=True).endswith("The end state is right.\n")


def test_checking_for_each_other_is_right_in_either_order_and_wrong_only_at_the_same_instant():
    from examples.ordering.subscription import check, messages, naive

    for order in (messages, messages[::-1]):
        with Sandbox(naive) as aws:
            for target, message in order:
                aws.publish(target, message)
                aws.drain()
            check(aws)
