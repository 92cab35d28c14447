"""The sidecar with a fault put in: faulty_sidecar.py FAULT serve ..."""

import asyncio
import sys

import grpc

from extproc.cli import main
from extproc.isolation import rules
from extproc.sidecar import messages
from extproc.sidecar.processor import Processor


async def ends_at_once(_self, stream):
    await stream.read()


async def ends_before_the_body_reply(_self, stream):
    await stream.read()
    await stream.write(messages.SEND_THE_BODY)
    await stream.read()


async def hangs(_self, _stream):
    await asyncio.Event().wait()


async def breaks_the_call(_self, _stream):
    raise RuntimeError("a private matter")


def quotes_the_body(content, *_):
    raise RuntimeError(content)


if __name__ == "__main__":
    fault = sys.argv.pop(1)
    if fault == "quotes_the_body":
        rules.decide = quotes_the_body
    else:
        Processor.process = globals()[fault]
        # Only a streaming handler can end its call without a reply.
        grpc.stream_unary_rpc_method_handler = grpc.stream_stream_rpc_method_handler
    main()
