import itertools

import pytest

from tests.referee import queues


@pytest.mark.timeout(20)
def test_a_message_that_becomes_visible_during_a_receive_does_not_hang_the_referee(monkeypatch):
    queue = queues.Queue("q", {}, {})
    queue.send({"MessageBody": "x"})
    monkeypatch.setattr(queues, "now", lambda: 5e9)
    [message] = queue.receive(1, 10)
    queue._hide(message, until=5e9 + 11)  # Its first timer stays.
    monkeypatch.setattr(queues, "now", itertools.chain([5e9 + 10.5], itertools.repeat(5e9 + 11)).__next__)
    assert queue.receive(1, 10) == [message]
