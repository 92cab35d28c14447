"""The sidecar with a fault put in, also into its workers: FAULT=NAME faulty_sidecar.py serve ..."""

import asyncio
import os

import grpc

from extproc.commands.cli import main
from extproc.isolation import rules
from extproc.sidecar import messages, reload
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


fault = os.environ["FAULT"]
if fault == "quotes_the_body":
    rules.apply = lambda body, *_: quotes_the_body(body.encode())
elif fault == "breaks_on_reload":
    reload._read_at_rest = quotes_the_body
else:
    Processor.process = globals()[fault]
    # Only a streaming handler can end its call without a reply.
    grpc.stream_unary_rpc_method_handler = grpc.stream_stream_rpc_method_handler

if __name__ == "__main__":
    main()
