"""Server reflection, so that tools such as grpcurl need no proto files."""

from collections.abc import Iterable
from typing import Any, cast

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from grpc_reflection.v1alpha.reflection import ReflectionServicer
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from ratekeeper_server.rpc.grpc import Call
from ratekeeper_server.rpc.grpc_method import Method, Status


def add_file(pool: DescriptorPool, file: FileDescriptor) -> None:
    for dependency in file.dependencies:
        add_file(pool, dependency)
    pool.AddSerializedFile(file.serialized_pb)


def reflection(files: Iterable[Any]) -> dict[str, Method]:
    """Methods that describe the services of these files."""
    pool = DescriptorPool()
    services = []
    for file in files:
        add_file(pool, file)
        services += [service.full_name for service in file.services_by_name.values()]
    servicer = cast(Any, ReflectionServicer(services, pool))

    def answer(call: Call, message: bytes) -> None:
        try:
            request = ServerReflectionRequest.FromString(message)
        except DecodeError:
            return call.fail(Status.INVALID_ARGUMENT, "not a ServerReflectionRequest")
        for reply in servicer.ServerReflectionInfo([request], None):
            call.send(reply.SerializeToString())

    # The two versions are the same on the wire.
    method = Method([answer], streams_requests=True)
    return {
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo": method
        for version in ("v1", "v1alpha")
    }
