"""Our envoy.proto as tools expect to see it: in Envoy's package, with text as `string`."""

from collections.abc import Iterable

from google.protobuf.descriptor import FileDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

from ratekeeper.v1 import envoy_pb2
from ratekeeper_server.frontends.envoy import SERVICE
from ratekeeper_server.rpc.reflection import add_file


def public_file() -> FileDescriptor:
    file = FileDescriptorProto.FromString(envoy_pb2.DESCRIPTOR.serialized_pb)
    ours, theirs = file.package, SERVICE.rpartition(".")[0]
    file.name, file.package = "envoy/service/ratelimit/v3/rls.proto", theirs

    def convert(messages: Iterable[DescriptorProto]) -> None:
        for message in messages:
            convert(message.nested_type)
            for field in message.field:
                if field.type_name:
                    field.type_name = field.type_name.replace(ours, theirs)
                elif field.type == field.TYPE_BYTES and field.name != "raw_body":
                    field.type = field.TYPE_STRING

    convert(file.message_type)
    for method in file.service[0].method:
        method.input_type = method.input_type.replace(ours, theirs)
        method.output_type = method.output_type.replace(ours, theirs)

    # A pool of its own, since xds-protos may have put these names in the default one.
    pool = DescriptorPool()
    for dependency in envoy_pb2.DESCRIPTOR.dependencies:
        add_file(pool, dependency)
    pool.Add(file)
    return pool.FindFileByName(file.name)
