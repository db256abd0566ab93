from dataclasses import replace
from random import Random

import pytest

from tests.chaos.checker import Evidence, check, refused_to_start
from tests.chaos.traffic import BLOCKING, DELTAS, PAYMENTS, Item, cut_short, make_items, sending_order

ITEMS = [Item(DELTAS, "a", 1, "fragile"), Item(DELTAS, "a", 2, "plain"), Item(PAYMENTS, "b", 1, "killer")]
CLEAN = Evidence(rows=[("a", 1), ("a", 2)], events=[("a", 1, 1), ("a", 2, 2)], dead=["b.1"], waiting=[])


def test_a_refusal_to_start_is_told_from_a_crash_even_after_a_handler_has_failed():
    failure, refusal = "Traceback (most recent call last):\nRuntimeError: flaky\n", "Error: AWS denied a call.\n"
    assert refused_to_start(1, failure + refusal)
    assert not refused_to_start(1, failure)
    assert not refused_to_start(1, "Listening on payments.\n" + refusal)


def test_a_clean_campaign_has_no_findings():
    assert check(ITEMS, CLEAN) == {}


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("lost", {"rows": CLEAN.rows[:1]}),
        ("lost", {"events": CLEAN.events[1:]}),
        ("lost", {"dead": []}),
        ("twice", {"rows": CLEAN.rows * 2}),
        ("twice", {"events": CLEAN.events * 2}),
        ("out of order", {"rows": CLEAN.rows[::-1]}),
        ("out of order", {"events": CLEAN.events[::-1]}),
        ("wrong state", {"events": [("a", 1, 1), ("a", 2, 1)]}),
        ("phantom", {"rows": [*CLEAN.rows, ("b", 1)]}),
        ("innocent dead letter", {"dead": ["b.1", "a.2"]}),
        ("wrong cause", {"reasons": {("a.1", "exhausted"), ("b.1", "undecodable")}}),
        ("stalled", {"rows": CLEAN.rows[:1], "events": CLEAN.events[:1], "waiting": ["a.2"]}),
        ("stalled", {"dead": ["b.1", "a.1"]}),
    ],
)
def test_the_checker_names_each_kind_of_damage(kind, damage):
    assert list(check(ITEMS, replace(CLEAN, **damage))) == [kind]


def test_traffic_follows_from_the_seed_and_is_duplicated_and_shuffled():
    items = make_items(2000, Random(1))
    assert items == make_items(2000, Random(1)) != make_items(2000, Random(2))
    sent = sending_order(items, Random(1))
    assert len(sent) > len(set(sent)) == 2000

    def firsts(some, queue):
        return [item for item in dict.fromkeys(some) if item.queue == queue]

    assert firsts(sent, BLOCKING) == firsts(items, BLOCKING)
    assert firsts(sent, DELTAS) != firsts(items, DELTAS)


def test_a_campaign_cut_short_keeps_what_it_sent_and_leaves_no_gap():
    items = make_items(2000, Random(1))
    order = sending_order(items, Random(1))
    kept, shorter = cut_short(items, order, 700)
    assert shorter[:700] == order[:700] and set(shorter) == set(kept) == set(items[: len(kept)]) != set(items)
