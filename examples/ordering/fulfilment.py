"""One order's event is dead-lettered. Its later events wait, other orders flow, and redrive finishes it in order."""

import os
from typing import Annotated, Any

from pydantic import BaseModel

from msgflow import App, DynamoStore, Key, Message, Queue, Reject, State

STEPS = ["paid", "packed", "shipped"]


class OrderMoved(Message):
    order_id: Annotated[str, Key("order")]
    step: str


class Order(BaseModel):
    steps: list[str] = []


inbox = Queue("fulfilment.fifo", on_dead_letter="block")
app, naive = (App("fulfilment", store=DynamoStore("fulfilment-msgflow")) for _ in range(2))


@app.handler(inbox)
@naive.handler(Queue("fulfilment.fifo"))
def advance(event: OrderMoved, order: State[Order]) -> None:
    if (event.order_id, event.step) == ("o-1", "packed") and not os.environ.get("PACKING_FIXED"):
        raise Reject("no box fits this order")
    order.setdefault(Order()).steps.append(event.step)


messages = [(inbox, OrderMoved(order_id=order, step=step)) for step in STEPS for order in ("o-1", "o-2")]


def check(aws: Any) -> None:
    assert aws.load(Order, "order", "o-1").steps == (STEPS if os.environ.get("PACKING_FIXED") else ["paid"])
    assert aws.load(Order, "order", "o-2").steps == STEPS
