"""Stubs generated from the first release's inference.proto, against today's server."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_tools import protoc

from shardline.v1 import inference_pb2
from tests.coordinator.front.scripted import CONTEXT, ids

STORED = Path(__file__).parents[1] / "stored" / "grpc"
# In a process of its own, since both releases' messages have the same names.
PROGRAM = """
import json, sys, grpc
import inference_pb2 as pb
from inference_pb2_grpc import InferenceStub

stub = InferenceStub(grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]))
chat = pb.Prompt(chat=pb.Chat(messages=[pb.ChatMessage(role="user", content="Hello")]))
replies = list(stub.Generate(pb.GenerateRequest(prompt=chat, options=pb.GenerateOptions(max_tokens=9))))
token_ids = list(stub.Tokenize(pb.TokenizeRequest(prompt=pb.Prompt(text="Hello you"))).token_ids)
print(json.dumps([
    "".join(reply.text for reply in replies),
    pb.FinishReason.Name(replies[-1].finish_reason),
    replies[-1].usage.completion_tokens,
    token_ids,
    stub.Detokenize(pb.DetokenizeRequest(token_ids=token_ids)).text,
    stub.ModelInfo(pb.ModelInfoRequest()).max_model_len,
]))
"""


@pytest.fixture
def stubs(tmp_path):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}", f"--descriptor_set_out={tmp_path}/set"]
    assert protoc.main(["protoc", f"-I{STORED}", *outputs, "inference.proto"]) == 0
    return tmp_path


async def test_every_call_works(server, stubs):
    command = [sys.executable, "-c", PROGRAM, server.front.grpc_address]
    output = await asyncio.to_thread(subprocess.check_output, command, cwd=stubs)
    assert json.loads(output) == ["Hi there", "FINISH_REASON_STOP", 3, ids("Hello you"), "Hello you", CONTEXT]


def wire_format(file):
    fields = {
        (message.name, field.name, field.number, field.type, field.type_name, field.label, field.proto3_optional)
        for message in file.message_type
        for field in message.field
    }
    return fields | {(enum.name, value.name, value.number) for enum in file.enum_type for value in enum.value}


def test_no_field_has_gone_or_changed(stubs):
    (then,) = FileDescriptorSet.FromString((stubs / "set").read_bytes()).file
    now = FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    assert wire_format(then) - wire_format(now) == set()
