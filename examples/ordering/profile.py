"""A profile edit and its typo fix arrive swapped. Each is a whole snapshot, so only the latest matters."""

from typing import Annotated, Any

from pydantic import BaseModel

from msgflow import App, DynamoStore, Key, Latest, Message, Queue, State, Version


class ProfileEdited(Message):
    user_id: Annotated[str, Key("profile")]
    version: Annotated[int, Version()]
    bio: str


class Profile(BaseModel):
    bio: str


inbox = Queue("profiles")
app, naive = (App("profiles", store=DynamoStore("profiles-msgflow")) for _ in range(2))


@app.handler(inbox, versions=Latest(per="entity"))
@naive.handler(inbox)
def save(event: ProfileEdited, profile: State[Profile]) -> None:
    profile.value = Profile(bio=event.bio)


messages = [
    (inbox, ProfileEdited(user_id="u-1", version=2, bio="I like queues")),
    (inbox, ProfileEdited(user_id="u-1", version=1, bio="I like qeueus")),
]


def check(aws: Any) -> None:
    assert aws.load(Profile, "profile", "u-1") == Profile(bio="I like queues")
