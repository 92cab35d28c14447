"""A small endpoint picker. Like llm-d's, it takes the body in full duplex, and then names a replica in a header."""

import asyncio
import threading
from contextlib import contextmanager

import grpc
from envoy_data_plane.envoy.config.core.v3 import HeaderValue, HeaderValueOption
from envoy_data_plane.envoy.service.ext_proc import v3 as api

from extproc.local.child import free_port

DESTINATION = "x-gateway-destination-endpoint"


def _echo(body, is_last):
    streamed = api.StreamedBodyResponse(body=body, end_of_stream=is_last)
    return api.BodyResponse(response=api.CommonResponse(body_mutation=api.BodyMutation(streamed_response=streamed)))


class Picker:
    def __init__(self, replica):
        self.replica, self.bodies, self.port = replica, [], free_port()

    def _choice(self):
        header = HeaderValueOption(header=HeaderValue(key=DESTINATION, raw_value=str(self.replica).encode()))
        response = api.CommonResponse(header_mutation=api.HeaderMutation(set_headers=[header]), clear_route_cache=True)
        return api.ProcessingResponse(request_headers=api.HeadersResponse(response=response))

    async def _process(self, requests, _context):
        body = b""
        async for request in requests:
            if request.request_headers is not None and request.request_headers.end_of_stream:
                yield self._choice()
            elif request.request_body is not None:
                body += request.request_body.body
                if request.request_body.end_of_stream:
                    self.bodies.append(body)
                    yield self._choice()
                    for start in range(0, len(body), 60_000):
                        piece = _echo(body[start : start + 60_000], start + 60_000 >= len(body))
                        yield api.ProcessingResponse(request_body=piece)
            elif request.response_headers is not None:
                yield api.ProcessingResponse(response_headers=api.HeadersResponse())
            elif request.response_body is not None:
                piece = _echo(request.response_body.body, request.response_body.end_of_stream)
                yield api.ProcessingResponse(response_body=piece)

    @contextmanager
    def serving(self):
        async def start():
            server = grpc.aio.server(options=[("grpc.max_receive_message_length", 2**26)])
            handler = grpc.stream_stream_rpc_method_handler(self._process, api.ProcessingRequest.parse, bytes)
            server.add_registered_method_handlers("envoy.service.ext_proc.v3.ExternalProcessor", {"Process": handler})
            server.add_insecure_port(f"127.0.0.1:{self.port}")
            await server.start()
            return server

        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        server = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(server.stop(0), loop).result()
            loop.call_soon_threadsafe(loop.stop)
