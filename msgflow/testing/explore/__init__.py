"""Runs apps in memory, on the real pipeline, in every order that their queues allow."""

from msgflow.testing.explore.api import explore

__all__ = ["explore"]
