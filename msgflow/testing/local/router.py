"""Sends each request to the corrected service, or else to moto's own app."""

import logging
from collections import Counter
from functools import cache, partial
from typing import Any

from moto.core import utils
from moto.core.request import Request
from moto.core.responses import BaseResponse
from moto.dynamodb.models import dynamodb_backends
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from moto.sns.models import sns_backends
from moto.sqs.models import sqs_backends
from werkzeug.wrappers import Response

from msgflow.testing.local import dynamodb, sns, sqs
from msgflow.testing.local.environment import REGION, SIGNED_FOR
from msgflow.testing.local.world import ACCOUNT, Json, LocalWorld

CORRECTED_APIS: dict[str, Any] = {"sqs": sqs.LocalSqsApi, "sns": sns.LocalSnsApi, "dynamodb": dynamodb.LocalDynamoApi}
CORRECTED_BACKENDS: list[tuple[Any, Any]] = [
    (sqs_backends, sqs.LocalSqsBackend),
    (sns_backends, sns.LocalSnsBackend),
    (dynamodb_backends, dynamodb.LocalDynamoBackend),
]
MOTO = DomainDispatcherApplication(create_backend_app)
# moto makes a loader for each service model, and each loader lists the folders of all services again.
vars(utils)["create_loader"] = cache(vars(utils)["create_loader"])


class ServedRequest(Request):
    from_wsgi_server = True
    max_form_memory_size = None


class RequestRouter:
    def __init__(self, world: LocalWorld, calls: Counter[str]) -> None:
        self._world, self._calls = world, calls
        with world.entered():
            for backends, corrected in CORRECTED_BACKENDS:
                backends[ACCOUNT].backend = partial(corrected, world)

    def __call__(self, environ: Json) -> Response:
        environ["HTTP_X_MOTO_ACCOUNT_ID"] = ACCOUNT
        with self._world.entered():
            if self._world.closed:
                return Response("This local AWS is closed.", 503)
            try:
                return self._serve(environ)
            except NotImplementedError as error:
                return Response(str(error), 501)
            except Exception as error:
                logging.getLogger(__name__).exception("Local AWS failed to serve a request")
                return Response(repr(error), 500)
            finally:
                self._world.announce()

    def _serve(self, environ: Json) -> Response:
        signed = SIGNED_FOR.search(environ.get("HTTP_AUTHORIZATION", ""))
        region, service = signed.groups() if signed else (REGION, "s3")
        if service in CORRECTED_APIS and not environ.get("HTTP_X_AMZ_TARGET", "").startswith("DynamoDBStreams"):
            return self._serve_corrected(environ, region, service)
        moto = BaseResponse("cloudwatch" if service == "monitoring" else service)
        action = moto._get_action_from_request(ServedRequest(environ.copy()))
        self._calls[f"{service}:{action or environ['REQUEST_METHOD']}"] += 1
        environ["wsgi.input"].seek(0)
        return Response.from_app(MOTO, environ, buffered=True)

    def _serve_corrected(self, environ: Json, region: str, service: str) -> Response:
        request, api = ServedRequest(environ), CORRECTED_APIS[service]()
        on_messages = sqs.MESSAGE_ACTIONS.fullmatch(environ.get("HTTP_X_AMZ_TARGET", ""))
        action = on_messages[1] if on_messages else api._get_action_from_request(request) or ""
        self._calls[f"{service}:{action}"] += 1
        if on_messages and (reply := sqs.LocalSqsApi().shortcut(action, region, environ["wsgi.input"].getvalue())):
            return Response(reply, content_type="application/x-amz-json-1.0")
        api._get_action = lambda: action  # moto would work it out five more times.
        status, headers, body = api._dispatch(request)
        return Response(body, status, headers)
