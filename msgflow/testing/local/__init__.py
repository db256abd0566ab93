"""Local AWS: moto on loopback, corrected where it differs from SQS, SNS and DynamoDB."""

from msgflow.testing.local.aws import LocalAws

__all__ = ["LocalAws"]
