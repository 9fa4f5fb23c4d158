"""SageMaker, which carries another protocol's bodies. boto3 finds the credentials and the region as it always does."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from pytest_tokcheck.backends.extras import need
from pytest_tokcheck.endpoints import framing
from pytest_tokcheck.endpoints.protocol import (
    ATTEMPTS,
    Breakdown,
    Rejected,
    Response,
    ServerError,
    Stalled,
    Transport,
    cut_stream,
)

_SAFE_TO_SHOW = ("ValidationError", "ValidationException", "ModelNotReadyException", "ModelStreamError")


class SageMaker(Transport):
    has_routes = False

    def __init__(self, target: str, timeout: float) -> None:
        """`target` is an endpoint's name, or `name/inference-component`."""
        need("boto3", "sagemaker")
        self.url = target
        name, _, component = target.partition("/")
        self._address = {"EndpointName": name, **({"InferenceComponentName": component} if component else {})}
        self._timeout = timeout
        self._client: Any = None

    def close(self) -> None:
        if self._client:
            self._client.close()

    def send(self, path: str, body: Mapping[str, Any] | None = None, *, stream: bool = False) -> Response:
        from botocore import exceptions

        self.count_request()
        try:
            return Response(framing.parse(framing.decode(framing.gather(self._invoke(body, stream)))))
        except exceptions.EventStreamError as error:
            raise cut_stream(
                "{Code}: {Message}".format_map({"Code": "", "Message": ""} | error.response["Error"])
            ) from None
        except (exceptions.ResponseStreamingError, exceptions.IncompleteReadError):
            raise cut_stream() from None
        except exceptions.ClientError as error:
            code, reply = error.response["Error"].get("Code"), error.response
            if code == "ModelError":
                raise Rejected(reply.get("OriginalStatusCode", 424), str(reply.get("OriginalMessage"))[:400]) from None
            # A message about credentials can quote the request's signature and token.
            detail = str(reply["Error"].get("Message", ""))[:400] if code in _SAFE_TO_SHOW else ""
            fix = "check the endpoint's name, the region and the credentials"
            raise ServerError(Breakdown.REFUSES_THE_CALL, fix, detail, figure=code) from None
        except exceptions.BotoCoreError as error:
            if "Timeout" in type(error).__name__:
                raise Stalled(self._timeout) from None
            fix = "check the AWS credentials, the region and the connection"
            raise ServerError(Breakdown.CANNOT_BE_REACHED, fix, type(error).__name__) from None
        except Exception as error:
            if not type(error).__module__.startswith(("urllib3", "botocore")):
                raise
            raise cut_stream() from None  # An event stream lets the errors of its connection through.

    def _invoke(self, body: Mapping[str, Any] | None, stream: bool) -> Iterator[bytes]:
        import boto3
        from botocore.config import Config

        if self._client is None:
            retries = {"total_max_attempts": ATTEMPTS, "mode": "standard"}
            config = Config(connect_timeout=self._timeout, read_timeout=self._timeout, retries=retries)
            self._client = boto3.Session().client("sagemaker-runtime", config=config)
        call = {**self._address, "ContentType": "application/json", "Body": json.dumps(body).encode()}
        if not stream:
            yield from self._client.invoke_endpoint(**call)["Body"].iter_chunks()
            return
        deadline = time.monotonic() + self._timeout
        for event in self._client.invoke_endpoint_with_response_stream(**call)["Body"]:
            if time.monotonic() > deadline:
                raise Stalled(self._timeout)
            yield event.get("PayloadPart", {}).get("Bytes", b"")
