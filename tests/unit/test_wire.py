"""proto/ against Envoy's own API, and against the module compiled from it."""

import dataclasses

import pytest
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.extensions.filters.http.ext_proc import v3 as ext_proc_filter
from envoy_data_plane.envoy.service.ext_proc import v3 as ext_proc
from envoy_data_plane.envoy.type import v3 as types
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from extproc.isolation.decision import Decision
from extproc.sidecar.messages import decision_reply
from extproc.sidecar.wire import ext_proc_pb2 as wire
from tests.common import ROOT

MESSAGES = wire.DESCRIPTOR.message_types_by_name.values()


@pytest.mark.parametrize("ours", [field for message in MESSAGES for field in message.fields], ids=lambda f: f.full_name)
def test_each_field_has_envoys_number_and_type(ours):
    name = ours.containing_type.name
    envoys = next(getattr(module, name) for module in (ext_proc, core, types) if hasattr(module, name))
    field = {field.name: field for field in dataclasses.fields(envoys)}[ours.name]
    theirs = field.metadata["betterproto"]

    assert ours.number == theirs.number
    assert (ours.containing_oneof and ours.containing_oneof.name) == theirs.group
    if ours.message_type and ours.message_type.GetOptions().map_entry:
        assert theirs.proto_type == "map"
        assert field.type.endswith(f"{ours.message_type.fields_by_name['value'].message_type.name}]")
        return
    kind = FieldDescriptorProto.Type.Name(ours.type).removeprefix("TYPE_").lower()
    assert ("enum" if ours.full_name.endswith("HttpStatus.code") else kind) == theirs.proto_type
    assert ours.is_repeated == theirs.repeated
    if ours.message_type:
        assert ours.message_type.name.replace("Duration", "timedelta") in field.type


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (wire.ProtocolConfiguration.BodySendMode, ext_proc_filter.ProcessingModeBodySendMode),
        (wire.HeaderValueOption.HeaderAppendAction, core.HeaderValueOptionHeaderAppendAction),
    ],
)
def test_each_enum_has_envoys_values(ours, theirs):
    assert dict(ours.items()) == {name: theirs[name].value for name, _ in ours.items()}


def test_the_generated_module_is_current(tmp_path):
    includes = [f"-Iextproc/sidecar/wire={ROOT}/proto", f"-I{protoc._get_resource_file_name('grpc_tools', '_proto')}"]
    assert protoc.main(["protoc", *includes, f"-o{tmp_path}/set", f"{ROOT}/proto/ext_proc.proto"]) == 0
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for message in [*fresh.message_type, *(nested for each in fresh.message_type for nested in each.nested_type)]:
        for field in message.field:
            field.ClearField("json_name")
    assert fresh == FileDescriptorProto.FromString(wire.DESCRIPTOR.serialized_pb), "run `make proto`"


@pytest.mark.parametrize("size", [1, 2**16 - 1, 2**16, 2**21 - 10, 2**21, 2**25])
def test_a_body_reply_of_any_size_reads_back_whole(size):
    body = b"x" * size
    decision = Decision(body, {}, (), {"admitted": True, "tenant": "acme", "scope": "none"}, ())
    reply = wire.ProcessingResponse.FromString(decision_reply(decision, None, None))
    assert reply.request_body.response.body_mutation.body == body
    assert [each.header.raw_value for each in reply.request_body.response.header_mutation.set_headers] == [b"%d" % size]
    assert dict(reply.dynamic_metadata["saltgate"].items()) == {"admitted": True, "tenant": "acme", "scope": "none"}
