"""The messages of a campaign's app. A key's first handlers and its timer's share an entity, so they take turns."""

from typing import Annotated

from msgflow import Key, Message, Version


class Payment(Message):
    key: str
    number: int
    trait: str


class Entry(Message):
    key: Annotated[str, Key("account")]
    number: int
    trait: str


class Delta(Message):
    key: Annotated[str, Key("account")]
    number: Annotated[int, Version()]
    trait: str


class FifoDelta(Delta): ...


class BulkDelta(Delta): ...


class Record(Entry): ...


class Applied(Message):
    key: Annotated[str, Key("ledger")]
    number: int
    trait: str
    count: int


class Changed(Message):
    key: Annotated[str, Key("account")]
    name: str


class Reminder(Message):
    key: Annotated[str, Key("account")]
    number: int


class Tick(Message):
    due: int


# Types of their own let a redrive pick them alone, so an innocent dead letter stays for the checker to find.
class FragilePayment(Payment): ...


class FragileEntry(Entry): ...


class FragileDelta(Delta): ...


class FragileFifoDelta(FifoDelta): ...


class FragileBulkDelta(BulkDelta): ...


class FragileRecord(Record): ...


class FragileApplied(Applied): ...
