"""The standard health service, grpc.health.v1."""

from collections.abc import Collection

from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from ratekeeper_server.rpc.grpc import Call
from ratekeeper_server.rpc.grpc_method import Method, Status


class Health:
    """Answers and streams the service's state of health."""

    def __init__(self, services: Collection[str]) -> None:
        self.serving = False
        self._services = {"", *services}
        # Each call's value says whether it watches a service that we have.
        self._watchers: dict[Call, bool] = {}
        self.methods = {
            "/grpc.health.v1.Health/Check": Method([self._check], is_public=True),
            "/grpc.health.v1.Health/Watch": Method(
                [self._watch], on_cancel=self._forget, is_public=True
            ),
        }

    def set_serving(self, serving: bool) -> None:
        self.serving = serving
        for call, known in self._watchers.items():
            if known:
                call.send(self._status(known))

    def close(self) -> None:
        """End the watches, which would otherwise hold their connections open."""
        self.set_serving(False)
        for call in self._watchers:
            call.finish()

    def _knows(self, message: bytes) -> bool:
        try:
            return HealthCheckRequest.FromString(message).service in self._services
        except DecodeError:
            return False

    def _status(self, known: bool) -> bytes:
        status = HealthCheckResponse.SERVING if self.serving else HealthCheckResponse.NOT_SERVING
        reply = HealthCheckResponse(status=status if known else HealthCheckResponse.SERVICE_UNKNOWN)
        return reply.SerializeToString()

    def _check(self, call: Call, message: bytes) -> None:
        if self._knows(message):
            call.reply(self._status(known=True))
        else:
            call.fail(Status.NOT_FOUND, "unknown service")

    def _watch(self, call: Call, message: bytes) -> None:
        self._watchers[call] = known = self._knows(message)
        call.send(self._status(known))

    def _forget(self, call: Call) -> None:
        self._watchers.pop(call, None)
