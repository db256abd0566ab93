"""An app that books payments in a table of its own, and tells a downstream queue."""

import os
import time
from pathlib import Path
from typing import Annotated

from sqlalchemy import text
from sqlalchemy.orm import Session

from msgflow import App, Context, DynamoStore, Key, Message, Queue, Retry, SqlStore

payments, booked = Queue("payments", visibility=3, concurrency=3), Queue("booked.fifo")
_ADD = text("UPDATE balances SET cents = cents + :cents WHERE account = :account")


class Payment(Message):
    account: Annotated[str, Key("account")]
    cents: int


class Booked(Message):
    account: Annotated[str, Key("account")]
    payment: str


def build(database, journal):
    """`database` is a SQL URL, or "dynamo"."""
    store = DynamoStore("bank-msgflow") if database == "dynamo" else SqlStore(database)
    app = App("bank", store=store, publishes=[booked], retry=Retry(delay=0))

    def announce(payment, ctx):
        ctx.publish(booked, Booked(account=payment.account, payment=ctx.id))
        with Path(journal).open("a") as file:
            file.write(f"{os.getpid()}\n")
        time.sleep(0.03)

    def book_in_sql(payment: Payment, session: Session, ctx: Context):
        session.execute(_ADD, payment.model_dump())
        announce(payment, ctx)

    def book_in_dynamo(payment: Payment, ctx: Context):
        add = {"UpdateExpression": "ADD cents :c", "ExpressionAttributeValues": {":c": {"N": str(payment.cents)}}}
        ctx.dynamo_write({"Update": {"TableName": "balances", "Key": {"account": {"S": payment.account}}, **add}})
        announce(payment, ctx)

    app.handler(payments)(book_in_dynamo if database == "dynamo" else book_in_sql)
    return app


if "BANK_DATABASE" in os.environ:
    app = build(os.environ["BANK_DATABASE"], os.environ["BANK_JOURNAL"])
