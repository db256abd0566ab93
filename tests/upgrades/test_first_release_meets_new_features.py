"""What docs/upgrading.md says of a worker of the first release, in an app that already uses later features."""

import base64
import json
import zlib

from msgflow import Publisher
from msgflow.app import spec_of
from msgflow.core.store import Address, Record, Write
from tests.support.orders import deploy, text_attributes, url_of
from tests.support.waiting import eventually
from tests.timers.support import waiting
from tests.upgrades.ledger import Delta, Entry, deltas, entries
from tests.upgrades.releases import FIRST_RELEASE, TODAY


def test_it_ignores_a_pause_and_leaves_the_outbox_and_timers_to_a_new_worker(deployment):
    deploy(app := deployment.app)
    deployment.cli(TODAY, "pause", "ledger:app", "entries.fifo")
    with app.outbox() as outbox:
        outbox.publish(deltas, Delta(key="k", number=1))
        outbox.publish(deltas, Delta(key="k", number=2), timer="due")
    with Publisher() as publisher:
        publisher.publish(entries, Entry(key="k", number=1))

    old = deployment.start(FIRST_RELEASE).ready()
    eventually(lambda: deployment.entered("k"))
    assert old.stop() == 0
    assert (deployment.depth("deltas"), deployment.seen("k").numbers) == (0, [])

    deployment.start(TODAY)
    eventually(lambda: deployment.seen("k").numbers == [1, 2])


def test_it_handles_a_queued_timer_even_if_that_was_cancelled_and_leaves_a_waiting_one_alone(deployment):
    deploy(app := deployment.app)
    with app.outbox() as outbox:
        outbox.publish(entries, Entry(key="k", number=1), timer="soon")
        outbox.publish(entries, Entry(key="k", number=2), timer="later", delay=3600)

    def relay_and_look():
        app.lambda_handler({})
        return deployment.depth("entries.fifo")

    eventually(relay_and_look)
    with app.outbox() as outbox:
        outbox.cancel("soon")
    deployment.start(FIRST_RELEASE)
    eventually(lambda: deployment.entered("k"))
    assert (deployment.entered("k"), waiting(app)) == ([1], ["later"])


def test_it_takes_an_encoded_kafka_value_for_the_value_and_its_dead_letter_can_be_redriven(deployment, referee):
    def send_as_a_relay_does(queue, data, encoding):
        attributes = text_attributes(**{"msgflow.encoding": encoding})
        referee.client("sqs").send_message(
            QueueUrl=url_of(referee, queue), MessageBody=base64.b64encode(data).decode(), MessageAttributes=attributes
        )

    deploy(deployment.app)
    send_as_a_relay_does("values", b"\xff", "base64")
    send_as_a_relay_does("deltas", zlib.compress(b'{"key": "k", "number": 1}'), "zlib")
    old = deployment.start(FIRST_RELEASE).ready()
    eventually(lambda: deployment.depth("deltas-dlq") and deployment.echoed())
    assert list(deployment.echoed()) == [base64.b64encode(b"\xff").hex()]
    assert old.stop() == 0

    deployment.start(TODAY)
    deployment.cli(TODAY, "dlq", "redrive", "deltas", "--yes")
    eventually(lambda: deployment.seen("k").numbers == [1])


def test_it_leaves_a_message_on_its_queue_while_the_key_has_an_unsent_kafka_message(deployment):
    deploy(deployment.app)
    store, address = spec_of(deployment.app).store, Address("ledger#entity#stock:k", "-")
    unsent = {"to": {"kind": "kafka", "reference": "orders"}, "body": "{}", "attributes": {}}
    data = json.dumps({"v": 1, "value": {"kind": "entity", "key": "stock:k", "outbox": [unsent]}})
    store.commit([Write(address, None, Record(address, "r", data))])
    with Publisher() as publisher:
        publisher.publish(deltas, Delta(key="k", number=1))

    old = deployment.start(FIRST_RELEASE)
    old.logged("could not be processed, and stays on the queue")
    assert old.stop() == 0
    deployment.workers.remove(old)  # The fixture would take that line for a fault.
    assert (deployment.depth("deltas"), deployment.depth("deltas-dlq")) == (1, 0)
    assert store.get([address])[0].data == data
