"""The floor: a grpcio processor that does nothing. It hands the body back as it came, with the marker.

`FLOOR=tuned floor.py serve ...` runs it on saltgate's own server, so all that differs is the work on each request.
`FLOOR=stock floor.py serve ...` runs it as one would first write it for grpc.aio and uvloop.
"""

import os

import grpc

from extproc.commands.cli import main
from extproc.isolation.decision import Decision
from extproc.sidecar import messages, tuning
from extproc.sidecar.processor import Processor, Stream
from extproc.sidecar.wire import ext_proc_pb2 as wire

_MARKED = wire.ProcessingResponse(dynamic_metadata={"saltgate": {"admitted": True}}).SerializeToString()


async def _receive(stream: Stream) -> bytes:
    await stream.read()
    await stream.write(messages.SEND_THE_BODY)
    message = await stream.read()
    return wire.ProcessingRequest.FromString(message).request_body.body if isinstance(message, bytes) else b""


async def tuned(_self: Processor, stream: Stream) -> bytes:
    return messages.decision_reply(Decision(await _receive(stream), {}, (), {"admitted": True}, ()), None, None)


async def stock(_self: Processor, stream: Stream) -> None:
    reply = wire.ProcessingResponse.FromString(_MARKED)
    reply.request_body.response.body_mutation.body = await _receive(stream)
    await stream.write(reply.SerializeToString())


# The workers import this file too.
Processor.process = globals()[os.environ["FLOOR"]]  # type: ignore[method-assign]
if os.environ["FLOOR"] == "stock":
    grpc.stream_unary_rpc_method_handler = grpc.stream_stream_rpc_method_handler
    tuning.apply = lambda: None

if __name__ == "__main__":
    main()
