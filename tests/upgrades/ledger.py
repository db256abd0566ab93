"""An app that every release can run. Each effect is a row that says which process made it."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel
from sqlalchemy import text
from sqlalchemy.orm import Session

from msgflow import App, Context, Key, Message, Queue, Reject, Sequential, SqlStore, State, Version


class Delta(Message):
    key: Annotated[str, Key("stock")]
    number: Annotated[int, Version()]


class Entry(Message):
    key: Annotated[str, Key("account")]
    number: int


class Seen(BaseModel):
    numbers: list[int] = []
    processes: set[int] = set()


deltas, echoes = Queue("deltas", concurrency=4), Queue("echoes.fifo")
values = Queue("values")
entries = Queue("entries.fifo", concurrency=4, on_dead_letter="block")


def build(url, mended):
    app = App("ledger", store=SqlStore(url), publishes=[echoes])

    @app.handler(deltas, versions=Sequential())
    async def add(delta: Delta, seen: State[Seen], ctx: Context):
        seen.setdefault(Seen()).numbers.append(delta.number)
        seen.value.processes.add(os.getpid())
        ctx.publish(echoes, delta)

    @app.handler(entries)
    def enter(entry: Entry, session: Session):
        row = entry.model_dump() | {"process": os.getpid()}
        session.execute(text("INSERT INTO entries (key, number, process) VALUES (:key, :number, :process)"), row)
        if entry.number == 3 and not Path(mended).exists():
            raise Reject("Not mended yet.")

    @app.handler(values)
    async def echo(value: bytes, ctx: Context):
        ctx.publish(echoes, Entry(key=value.hex(), number=1))

    return app


if "LEDGER_URL" in os.environ:
    app = build(os.environ["LEDGER_URL"], os.environ["LEDGER_MENDED"])
