"""Workers of an earlier release and of today share a store and its queues."""

import random
from itertools import count

import pytest

from msgflow import Publisher
from tests.support.orders import deploy
from tests.support.waiting import eventually
from tests.upgrades import ledger
from tests.upgrades.ledger import Delta, Entry
from tests.upgrades.releases import RELEASES, TODAY

pytestmark = pytest.mark.parametrize("earlier", RELEASES)
KEYS = [f"k{number}" for number in range(12)]


def publish(numbers):
    """Each delta goes twice, and they go in any order."""
    deltas = [Delta(key=key, number=number) for key in KEYS for number in numbers] * 2
    random.Random(numbers[0]).shuffle(deltas)
    with Publisher() as publisher:
        publisher.publish_many(ledger.deltas, deltas, ids=[f"{delta.key}-{delta.number}" for delta in deltas])
        publisher.publish_many(ledger.entries, [Entry(key=key, number=n) for n in numbers for key in KEYS])


def assert_each_effect_once_and_in_order(deployment, numbers):
    eventually(lambda: all(len(deployment.entered(key)) >= len(numbers) for key in KEYS))
    eventually(lambda: not deployment.depth("deltas") and deployment.depth("echoes.fifo") >= len(KEYS) * len(numbers))
    expected = dict.fromkeys(KEYS, numbers)
    assert {key: deployment.entered(key) for key in KEYS} == expected
    assert {key: deployment.seen(key).numbers for key in KEYS} == expected
    assert deployment.echoed() == expected


def test_both_keep_effects_once_versions_in_order_and_groups_blocked(deployment, earlier):
    numbers = list(range(1, 13))
    deploy(deployment.app)
    both = {worker.ready().pid for worker in [deployment.start(earlier), deployment.start(TODAY)]}

    publish(numbers)
    eventually(lambda: not deployment.depth("entries.fifo"))
    assert [deployment.entered(key) for key in KEYS] == [[1, 2]] * len(KEYS)
    assert deployment.depth("entries-dlq.fifo") == len(KEYS)

    deployment.mend()
    deployment.cli(TODAY, "dlq", "redrive", "entries.fifo", "--yes")
    assert_each_effect_once_and_in_order(deployment, numbers)
    assert set().union(*(deployment.seen(key).processes for key in KEYS)) == deployment.entered_by() == both


def test_a_rolling_deployment_forward_and_back_under_load_loses_and_doubles_nothing(deployment, earlier):
    numbers, next_number = [], count(1)

    def publish_more():
        numbers.extend(more := [next(next_number) for _ in range(3)])
        publish(more)

    def publish_until_it_has_worked(worker):
        eventually(lambda: publish_more() or worker.pid in deployment.entered_by())

    deployment.mend()
    deploy(deployment.app)
    running = [deployment.start(earlier).ready()]
    publish_until_it_has_worked(running[0])
    for release in (TODAY, earlier):
        running.append(deployment.start(release).ready())
        publish_until_it_has_worked(running[-1])
        publish_more()
        assert running.pop(0).stop() == 0

    assert_each_effect_once_and_in_order(deployment, numbers)
    assert deployment.depth("entries-dlq.fifo") == deployment.depth("deltas-dlq") == 0
