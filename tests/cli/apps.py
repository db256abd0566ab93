"""Apps for the command line to load."""

from typing import Annotated

from msgflow import App, DynamoStore, Key, Message, Queue, Reject, Sequential, Topic, Version

events = Topic("events.fifo", archive_days=7)
plain = Topic("plain.fifo")


class Counted(Message):
    counter: Annotated[str, Key("counter")]
    version: Annotated[int, Version()]
    broken: bool = False


producer = App("producer", publishes=[events, plain])
printer = App("printer")
ordered = App("ordered", store=DynamoStore("ordered"))
blocking = App("blocking", store=DynamoStore("blocking"))
forgetful = App("forgetful", store=DynamoStore("forgetful", remember=1))


@printer.handler(Queue("printer.fifo", subscribe=[events, plain]))
@ordered.handler(Queue("ordered"), versions=Sequential())
@blocking.handler(Queue("blocking.fifo", on_dead_letter="block"))
@forgetful.handler(Queue("forgetful.fifo", subscribe=[events]))
def show(event: Counted) -> None:
    if event.broken:
        raise Reject("broken")
    print(f"ran {event.counter} {event.version}", flush=True)
