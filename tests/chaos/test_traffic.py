from itertools import islice
from random import Random

import pytest

from tests.chaos.outbox import plan
from tests.chaos.traffic import BLOCKING, DELTAS, RECORDS, TYPES, cut_short, make_items, rounds_for, sending_order


def test_traffic_follows_from_the_seed_and_is_duplicated_and_shuffled():
    items = make_items(2000, Random(1))
    assert items == make_items(2000, Random(1)) != make_items(2000, Random(2))
    sent = sending_order(items, Random(1))
    assert len(sent) > len(set(sent)) == 2000

    def firsts(some, queue):
        return [item for item in dict.fromkeys(some) if item.queue == queue]

    assert firsts(sent, BLOCKING) == firsts(items, BLOCKING)
    assert firsts(sent, RECORDS) == firsts(items, RECORDS)
    assert firsts(sent, DELTAS) != firsts(items, DELTAS)


def test_a_record_without_an_id_is_sent_once_since_nothing_could_tell_its_duplicate():
    foreign = [item for item in sending_order(make_items(2000, Random(1)), Random(1)) if len(item.attributes) == 1]
    assert len(foreign) == len(set(foreign)) > 0


@pytest.mark.parametrize("seed", range(5))
def test_the_smallest_campaign_has_every_trait(seed):
    traits = {item.trait for item in make_items(500, Random(seed))}
    assert traits == {"plain", "slow", "flaky", "spoiler", "fragile", "garbage", "killer", "sleeper"}


def test_a_longer_run_has_more_rounds_of_blows_with_more_messages_between_them():
    assert [rounds_for(count) for count in (1000, 100_000, 1_000_000)] == [1, 3, 8]


def test_a_campaign_cut_short_keeps_what_it_sent_and_leaves_no_gap():
    items = make_items(2000, Random(1))
    order = sending_order(items, Random(1))
    kept, shorter = cut_short(items, order, 700)
    assert shorter[:700] == order[:700] and set(shorter) == set(kept) == set(items[: len(kept)]) != set(items)


def test_the_producers_plan_follows_from_the_seed_and_has_every_fate_in_the_smallest_campaign():
    first, again, other = (list(islice(plan.transactions(Random(seed)), 100)) for seed in (1, 1, 2))
    assert first == again != other
    assert {fate for _, fate in first} == plan.FATES.keys()


def test_a_short_run_has_only_busy_keys_and_a_long_one_fills_up_with_quiet_keys_on_every_queue():
    assert {item.key[0] for item in make_items(10_000, Random(1))} == {"k"}
    items = make_items(20_000, Random(1))
    busy, quiet = ([item for item in items if item.key.startswith(kind)] for kind in "kq")
    assert 9500 < len(busy) < 10_500
    assert {item.queue for item in busy} == {item.queue for item in quiet} == TYPES.keys()
    assert 0 < sum(item.trait != "plain" for item in quiet) < sum(item.trait != "plain" for item in busy) / 5
