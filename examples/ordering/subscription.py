"""SubscriptionCreated and AccountCreated come on separate queues, in either order or at the same instant.

Both are about one account, so they share its State, and whichever commits second sees the first.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from pydantic import BaseModel

from msgflow import App, Context, DynamoStore, Key, Message, Queue, State, Topic


class AccountCreated(Message):
    account_id: Annotated[str, Key("account")]


class SubscriptionCreated(Message):
    account_id: Annotated[str, Key("account")]
    plan: str


class SubscriptionActivated(Message):
    account_id: Annotated[str, Key("account")]
    plan: str


class Account(BaseModel):
    exists: bool = False
    pending_plan: str | None = None


accounts, subscriptions, activations = Topic("accounts"), Topic("subscriptions"), Topic("activations")
account_inbox = Queue("billing-accounts", subscribe=[accounts])
subscription_inbox = Queue("billing-subscriptions", subscribe=[subscriptions])

app = App("billing", store=DynamoStore("billing-msgflow"), publishes=[activations])


@app.handler(account_inbox)
async def open_account(event: AccountCreated, state: State[Account], ctx: Context) -> None:
    account = state.setdefault(Account())
    account.exists = True
    activate(event.account_id, account, ctx)


@app.handler(subscription_inbox)
async def subscribe(event: SubscriptionCreated, state: State[Account], ctx: Context) -> None:
    account = state.setdefault(Account())
    account.pending_plan = event.plan
    activate(event.account_id, account, ctx)


def activate(account_id: str, account: Account, ctx: Context) -> None:
    if account.exists and account.pending_plan:
        ctx.publish(activations, SubscriptionActivated(account_id=account_id, plan=account.pending_plan))
        account.pending_plan = None


class Database:
    """Stands in for two tables that each handler reads and then writes."""

    def __init__(self) -> None:
        self.accounts: set[str] = set()
        self.pending: dict[str, str] = {}

    async def round_trip(self) -> None:
        await asyncio.sleep(0)


@asynccontextmanager
async def database() -> AsyncIterator[Database]:
    yield Database()


# Each checks for the other. That is right in either order, and leaves the plan pending for ever when both run at once.
naive = App("billing", lifespan=database, publishes=[activations])


@naive.handler(account_inbox)
async def add_account(event: AccountCreated, ctx: Context[Database]) -> None:
    plan = ctx.resources.pending.get(event.account_id)
    await ctx.resources.round_trip()
    ctx.resources.accounts.add(event.account_id)
    if plan:
        ctx.publish(activations, SubscriptionActivated(account_id=event.account_id, plan=plan))


@naive.handler(subscription_inbox)
async def add_subscription(event: SubscriptionCreated, ctx: Context[Database]) -> None:
    exists = event.account_id in ctx.resources.accounts
    await ctx.resources.round_trip()
    if exists:
        ctx.publish(activations, SubscriptionActivated(account_id=event.account_id, plan=event.plan))
    else:
        ctx.resources.pending[event.account_id] = event.plan


messages = [
    (subscriptions, SubscriptionCreated(account_id="a-1", plan="pro")),
    (accounts, AccountCreated(account_id="a-1")),
]


def check(aws: Any) -> None:
    assert SubscriptionActivated(account_id="a-1", plan="pro") in aws.published(activations), "it is still pending"
