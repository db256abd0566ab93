"""Account deltas come out of order: shuffled by a standard queue, or published out of order into a FIFO one.

Interest on a deposit is not the deposit after interest, so every version has to run, and in turn.
"""

from typing import Annotated, Any

from pydantic import BaseModel

from msgflow import App, DynamoStore, Key, Message, Queue, Sequential, State, Topic, Version


class Change(Message):
    account_id: Annotated[str, Key("account")]
    version: Annotated[int, Version()]


class Deposited(Change):
    cents: int


class InterestPaid(Change):
    percent: int


class Balance(BaseModel):
    cents: int = 0


def apply(event: Deposited | InterestPaid, state: State[Balance]) -> None:
    balance = state.setdefault(Balance())
    balance.cents += event.cents if isinstance(event, Deposited) else balance.cents * event.percent // 100


def declare(suffix: str) -> tuple[App, App, list[tuple[Topic, Change]]]:
    changes = Topic(f"changes{suffix}")
    inbox = Queue(f"balances{suffix}", subscribe=[changes])
    app, naive = (App("balances", store=DynamoStore("balances-msgflow")) for _ in range(2))
    app.handler(inbox, versions=Sequential())(apply)
    naive.handler(inbox)(apply)
    events = [
        Deposited(account_id="a-1", version=3, cents=500),
        Deposited(account_id="a-1", version=1, cents=1000),
        InterestPaid(account_id="a-1", version=2, percent=10),
    ]
    return app, naive, [(changes, event) for event in events]


app, naive, messages = declare("")


def check(aws: Any) -> None:
    assert aws.load(Balance, "account", "a-1") == Balance(cents=1600)
