"""UserUpdated arrives before UserCreated on a standard queue. The update defers until its user exists."""

from typing import Annotated, Any

from pydantic import BaseModel

from msgflow import App, Defer, DynamoStore, Key, Message, Queue, State


class UserCreated(Message):
    user_id: Annotated[str, Key("user")]
    email: str


class UserUpdated(Message):
    user_id: Annotated[str, Key("user")]
    email: str


class User(BaseModel):
    email: str


inbox = Queue("users")
app, naive = (App("users", store=DynamoStore("users-msgflow")) for _ in range(2))


@app.handler(inbox)
@naive.handler(inbox)
def create(event: UserCreated, user: State[User]) -> None:
    user.value = User(email=event.email)


@naive.handler(inbox)
def update_if_there(event: UserUpdated, user: State[User]) -> None:
    if user.value:  # Like an UPDATE that matches no row.
        user.value.email = event.email


@app.handler(inbox)
def update(event: UserUpdated, user: State[User]) -> None:
    if user.value is None:
        raise Defer("the user does not exist yet", delay=1)
    user.value.email = event.email


messages = [
    (inbox, UserUpdated(user_id="u-1", email="new@example.com")),
    (inbox, UserCreated(user_id="u-1", email="old@example.com")),
]


def check(aws: Any) -> None:
    assert aws.load(User, "user", "u-1") == User(email="new@example.com")
