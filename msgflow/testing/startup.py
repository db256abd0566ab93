"""Keeps a Sandbox quick to start."""

# Every Sandbox needs these, which the worker and moto would otherwise import in the middle of the first test.
import aiobotocore.session  # noqa: F401
import moto.sts.responses  # noqa: F401
