import pytest

from examples.shop import outside
from examples.shop.apps import Parcel, checkout, email, reporting, warehouse, warehouse_inbox
from examples.shop.events import OrderPaid, OrderPlaced, OrderShipped, orders, shipments
from msgflow.testing import Sandbox, explore


@pytest.fixture(autouse=True)
def _own_files(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_DATA", str(tmp_path))


@pytest.fixture
def aws():
    with Sandbox(checkout, email, warehouse, reporting) as sandbox:
        yield sandbox


def order(sku="kettle", email="ada@example.com"):
    return [
        OrderPlaced(order_id="o-1", version=1, email=email, sku=sku),
        OrderPaid(order_id="o-1", version=2, cents=3900),
    ]


def run(aws, events):
    for event in events:
        aws.publish(orders, event)
    aws.drain()


def test_an_order_is_confirmed_shipped_and_reported(aws):
    run(aws, order())

    assert outside.lines("mail") == ["o-1"]
    assert aws.published(shipments) == [OrderShipped(order_id="o-1", shelf="A1")]
    assert aws.load(Parcel, "order", "o-1") == Parcel(sku="kettle", paid=3900)
    assert sorted(outside.lines("report")) == ["o-1 OrderPaid", "o-1 OrderPlaced", "o-1 OrderShipped"]


def test_a_busy_mail_server_is_tried_until_it_takes_the_mail(aws):
    run(aws, order(email="ben@busy.example"))

    assert (outside.lines("mail-tries"), outside.lines("mail")) == (["o-1"] * 4, ["o-1"])


def test_an_unknown_product_is_dead_lettered_and_ships_after_a_redrive(aws):
    run(aws, order(sku="samovar"))
    [letter] = aws.dead_letters(warehouse_inbox)
    assert (letter.type, letter.key) == ("OrderPaid", "order:o-1") and "not in the catalogue" in letter.error
    assert aws.published(shipments) == []

    outside.append("catalogue", "samovar")
    assert aws.redrive(warehouse_inbox) == 1
    aws.drain()
    assert aws.published(shipments) == [OrderShipped(order_id="o-1", shelf="C1")]
    assert aws.dead_letters(warehouse_inbox) == []


def test_a_payment_that_overtakes_its_order_is_counted_once_whatever_crashes():
    def check(aws):
        assert aws.load(Parcel, "order", "o-1") == Parcel(sku="kettle", paid=3900)
        assert aws.published(shipments) == [OrderShipped(order_id="o-1", shelf="A1")]

    assert not explore(warehouse, [(orders, event) for event in reversed(order())], check).sampled
