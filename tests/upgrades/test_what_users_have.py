"""What users stored with an earlier release opens whole, and the programs that they wrote for it still run."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.orders import deploy
from tests.support.waiting import eventually
from tests.upgrades.ledger import Entry, entries
from tests.upgrades.releases import RELEASES, SECOND_RELEASE, TODAY, extract, install

pytestmark = pytest.mark.slow


def publish(deployment, release, queue, kind, entity, numbers):
    lines = "\n".join(json.dumps({"key": "k", "number": number}) for number in numbers)
    deployment.cli(release, "publish", queue, "--type", kind, "--key", f"{entity}:k", stdin=lines)


@pytest.mark.parametrize("earlier", RELEASES)
def test_todays_worker_finishes_what_a_release_left_queued_held_blocked_and_dead(deployment, earlier):
    deployment.cli(earlier, "infra", "apply", "ledger:app", "--yes")
    publish(deployment, earlier, "deltas", "Delta", "stock", [1, 3, 4])
    publish(deployment, earlier, "entries.fifo", "Entry", "account", [1, 2, 3, 4])
    old = deployment.start(earlier).ready()
    eventually(lambda: deployment.depth("deltas") == deployment.depth("entries.fifo") == 0)
    assert old.stop() == 0
    publish(deployment, earlier, "deltas", "Delta", "stock", [2])
    assert (deployment.seen("k").numbers, deployment.entered("k")) == ([1], [1, 2])

    exported = json.loads(deployment.cli(earlier, "dlq", "export", "entries.fifo"))
    today = json.loads(deployment.cli(TODAY, "dlq", "export", "entries.fifo"))
    assert {field: today[field] for field in exported} == exported

    deployment.mend()
    deployment.start(TODAY)
    deployment.cli(TODAY, "dlq", "redrive", "entries.fifo", "--yes")
    eventually(lambda: len(deployment.entered("k")) >= 4 and deployment.depth("echoes.fifo") >= 4)
    assert deployment.entered("k") == deployment.seen("k").numbers == deployment.echoed()["k"] == [1, 2, 3, 4]


USE_THE_OUTBOX = """
from ledger import Entry, app, entries

with app.outbox() as outbox:
    outbox.publish(entries, Entry(key="unsent", number=1))
    outbox.publish(entries, Entry(key="unsent", number=2))
    outbox.publish(entries, Entry(key="timer", number=1), timer="replaced")
    outbox.publish(entries, Entry(key="timer", number=2), timer="cancelled")
    outbox.publish(entries, Entry(key="timer", number=4), timer="kept")
"""


def test_todays_worker_takes_over_the_second_releases_outbox_timers_and_pause(deployment):
    deploy(app := deployment.app)
    deployment.python(SECOND_RELEASE, "-c", USE_THE_OUTBOX)
    deployment.cli(SECOND_RELEASE, "pause", "ledger:app", "entries.fifo")
    with app.outbox() as outbox:
        outbox.publish(entries, Entry(key="unsent", number=4))
        outbox.publish(entries, Entry(key="timer", number=5), timer="replaced")
        outbox.cancel("cancelled")

    deployment.start(TODAY)
    eventually(lambda: deployment.depth("entries.fifo") == 5)
    assert deployment.entered_by() == set()
    assert json.loads(deployment.cli(TODAY, "resume", "ledger:app", "entries.fifo", "--json"))["changed"]
    eventually(lambda: not deployment.depth("entries.fifo"))
    assert (deployment.entered("unsent"), deployment.entered("timer")) == ([1, 2, 4], [4, 5])


@pytest.fixture(params=RELEASES)
def run_old_program(tmp_path, request):
    """Runs Python among an earlier release's examples and their tests, with today's msgflow."""
    extract(request.param, tmp_path, "examples", "tests/examples/test_shop.py")
    install(TODAY, tmp_path)

    def run(*arguments):
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        result = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_a_releases_shop_passes_its_own_tests(run_old_program):
    assert "4 passed" in run_old_program("-m", "pytest", "-q", "-p", "no:django", "tests/examples/test_shop.py")


def test_a_releases_ordering_examples_end_right(run_old_program):
    program = """
import importlib
from examples.ordering.__main__ import NAMES
from msgflow.testing import explore

for name in NAMES:
    example = importlib.import_module(f"examples.ordering.{name}")
    print(name, explore(example.app, example.messages, example.check, budget=20).runs > 5)
"""
    assert run_old_program("-c", program).count("True") == 6
    assert run_old_program("-m", "examples.ordering", "balance").endswith("The end state is right.\n")
