"""A mock identity provider on loopback: it signs tokens, and serves its keys over TLS under a CA of its own."""

import socket
import socketserver
import ssl
import struct
import threading
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.common.address import Address
from extproc.envoy.gateway.tokens import Issuer, add_tokens
from extproc.local import certs
from extproc.local.child import free_port
from tests.configs import EnvoyConfig
from tests.servers import serving


class Provider:
    def __init__(self, name):
        self.name = f"https://{name}.example.com/realms/llm"
        self.key = ec.generate_private_key(ec.SECP256R1())
        self.port = free_port()
        self.reply = None
        """While it is set, this function answers in place of the keys."""
        self.asked_by = []

    @property
    def jwks(self):
        return {"keys": [jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)]}

    def token(self, **claims):
        """A claim that is None is left out."""
        claims = {"iss": self.name, "aud": "llm", "exp": int(time.time()) + 3600, "sub": "alice"} | claims
        return jwt.encode({name: value for name, value in claims.items() if value is not None}, self.key, "ES256")

    def inline(self, **fields):
        return Issuer(issuer=self.name, audiences=("llm",), jwks=self.jwks, **fields)

    def remote(self, folder, host="localhost", certified=None, **fields):
        """Makes its certificate, for `host` unless another name is `certified`."""
        authority, ca, own = certs.new_authority(), folder / f"ca-{self.port}.pem", folder / f"idp-{self.port}.pem"
        pair = certs.issue(authority, [certified or host])
        ca.write_bytes(authority.certificate_pem)
        own.write_bytes(pair.certificate_pem + pair.key_pem)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.tls.load_cert_chain(own)
        uri = f"https://{host}:{self.port}/certs?realm=llm"
        return Issuer(issuer=self.name, audiences=("llm",), jwks_uri=uri, **{"ca": str(ca)} | fields)

    def serving(self):
        async def keys(request):
            self.asked_by.append(request.headers.get("user-agent"))
            assert request.query["realm"] == "llm"
            return self.reply() if self.reply else web.json_response(self.jwks)

        app = web.Application()
        app.router.add_get("/certs", keys)
        return serving(app, self.tls, self.port)


class NameServer(socketserver.UDPServer):
    """DNS on loopback. Every name has the one IPv4 `address`, and no name exists while that is None."""

    address = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def finish_request(self, request, client):
        (query, channel), address = request, self.address
        question = query[12 : query.index(b"\0", 12) + 5]
        answer = b""
        if address and question.endswith(b"\0\1\0\1"):  # an A record, for the name at offset 12
            answer = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        head = query[:2] + struct.pack("!5H", 0x8180 if address else 0x8183, 1, bool(answer), 0, 0)
        channel.sendto(head + question + answer, client)

    def resolve_for(self, cluster):
        kind = "type.googleapis.com/envoy.extensions.network.dns_resolver.cares.v3.CaresDnsResolverConfig"
        resolver = {"@type": kind, "resolvers": [Address(*self.server_address).for_envoy()]}
        cluster["typed_dns_resolver_config"] = {"name": "envoy.network.dns_resolver.cares", "typed_config": resolver}
        cluster["dns_refresh_rate"] = "0.2s"


def with_tokens(*issuers, api_keys=True, **settings):
    config = EnvoyConfig()
    config.set_settings(settings)
    add_tokens(config.model, issuers, api_keys)
    return config
