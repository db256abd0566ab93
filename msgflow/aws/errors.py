"""Turns the SDK's exceptions into one sentence with a remedy."""

from collections.abc import Mapping
from typing import Any

from botocore import exceptions

from msgflow.core.errors import ConfigError, Outage
from msgflow.core.resources import short_name
from msgflow.core.text import printable, shorten

_DENIED = {
    "403",
    "AccessDenied",
    "AccessDeniedException",
    "AuthorizationError",
    "KMSAccessDenied",
    "KMS.AccessDeniedException",
}
_MISSING = {
    "AWS.SimpleQueueService.NonExistentQueue",
    "QueueDoesNotExist",
    "NotFound",
    "ResourceNotFoundException",
    "NoSuchBucket",
}
_UNKNOWN_CALLER = {"InvalidClientTokenId", "UnrecognizedClientException", "SignatureDoesNotMatch", "InvalidAccessKeyId"}
_SUBJECTS = ("QueueUrl", "QueueName", "TopicArn", "TableName", "Bucket", "Name")


class AwsError(Outage):
    """A failed call. `code` is AWS's error code, if AWS answered."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code

    @property
    def denied(self) -> bool:
        return self.code in _DENIED

    @property
    def missing(self) -> bool:
        return self.code in _MISSING


class SetupError(AwsError, ConfigError):
    """A failed call that will go on failing until someone changes the account or the environment."""


def explain(error: Exception, service: str = "", action: str = "", params: Mapping[str, Any] | None = None) -> AwsError:
    """`action` is the client's method, such as "receive_message"."""
    if isinstance(error, exceptions.NoRegionError):
        return SetupError("No AWS region is set. Set AWS_DEFAULT_REGION, or a region in your AWS profile.")
    if isinstance(error, exceptions.NoCredentialsError | exceptions.PartialCredentialsError):
        return SetupError("No AWS credentials were found. Set AWS_PROFILE, or try things locally with `msgflow dev`.")
    if isinstance(error, exceptions.ProfileNotFound):
        return SetupError(f"{error}. Choose one that `aws configure list-profiles` shows.")
    subject = next((short_name(params[name]) for name in _SUBJECTS if params and name in params), None)
    call = f"{service}:{action.title().replace('_', '')}" if action else getattr(error, "operation_name", "an AWS call")
    on = f" on {subject!r}" if subject else ""
    if not isinstance(error, exceptions.ClientError):
        detail = printable(shorten(str(error) or type(error).__name__, 300)).rstrip(".")
        return AwsError(f"No answer to {call}{on}: {detail}. Check the network, the region and AWS_ENDPOINT_URL.")
    code = error.response.get("Error", {}).get("Code", "")
    detail = printable(shorten(error.response.get("Error", {}).get("Message") or code, 500)).rstrip(".")
    if code in _MISSING:
        kind = {"sqs": "queue", "sns": "topic", "s3": "bucket", "dynamodb": "table"}.get(service, "resource")
        return SetupError(
            f"The {kind} {repr(subject) if subject else f'for {call}'} does not exist. Create it with "
            "`msgflow infra apply MOD:APP`, or check the region and MSGFLOW_PREFIX.",
            code,
        )
    if code in _DENIED:
        permission = call.removesuffix("Batch").replace("HeadObject", "GetObject")
        return SetupError(f"AWS denied {call}{on} ({detail}). Allow {permission} in the caller's IAM policy.", code)
    if code in _UNKNOWN_CALLER:
        return SetupError(f"AWS does not accept these credentials ({code}). Check AWS_PROFILE or the keys.", code)
    remedy = " Renew the credentials." if code.startswith("ExpiredToken") else ""
    return AwsError(f"{call}{on} failed with {code}: {detail}.{remedy}", code)
