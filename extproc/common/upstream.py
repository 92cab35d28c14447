"""A vLLM server, as --upstream names it."""

import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import certifi
import httpx

from extproc.common.address import Address
from extproc.common.problem import Problem


def system_ca() -> Path:
    return Path(ssl.get_default_verify_paths().cafile or certifi.where())


@dataclass(frozen=True)
class Upstream:
    url: httpx.URL
    ca: Path | None
    """The authorities that an https upstream is verified against."""
    server_name: str | None = None
    """The name in its certificate, where that isn't the URL's host."""

    @classmethod
    def parse(cls, text: str, ca: Path | None = None, server_name: str | None = None) -> "Upstream":
        try:
            url = httpx.URL(text)
        except httpx.InvalidURL:
            url = httpx.URL()
        # SDKs take a base URL that ends in /v1, so people paste that.
        plain = url.raw_path in (b"/", b"/v1", b"/v1/") and not url.userinfo and (url.port or 0) < 65536
        if url.scheme not in ("http", "https") or not url.host or b"," in url.raw_host or not plain:
            raise ValueError("must look like http://HOST:PORT or https://HOST:PORT, without a path or a password")
        if url.scheme == "http":
            return cls(url, None)
        return cls(url, (ca or system_ca()).absolute(), server_name)

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.ca else 80)

    @property
    def address(self) -> Address:
        return Address(self.url.raw_host.decode(), self.port)

    @property
    def authority(self) -> str:
        return self.url.netloc.decode()

    @property
    def tls_name(self) -> str:
        return self.server_name or self.address.host

    def client(self, engine_key: str | None, seconds: float) -> httpx.Client:
        """An HTTP client for it. It follows no redirect and uses no proxy, so vLLM's key goes nowhere else."""
        try:
            verify = ssl.create_default_context(cafile=self.ca) if self.ca else False
        except OSError:
            raise Problem(
                f"{self.ca} must hold the PEM certificates of authorities. Check ca or --upstream-ca."
            ) from None
        headers = {"authorization": f"Bearer {engine_key}"} if engine_key else {}
        return httpx.Client(
            base_url=self.url.join("/"),
            headers=headers,
            verify=verify,
            timeout=seconds,
            trust_env=False,
            event_hooks={"request": [self._name_the_server]},
        )

    def _name_the_server(self, request: httpx.Request) -> None:
        request.extensions["sni_hostname"] = self.tls_name

    def trouble(self, engine_key: str | None) -> str | None:
        """Why it can't serve, or None if it can."""
        health = self.url.join("/health")
        try:
            with self.client(engine_key, seconds=5) as client:
                status = client.get(health).status_code
        except (httpx.TransportError, ssl.SSLError) as error:
            remedy = (
                "Name its CA with ca or --upstream-ca." if "SSL" in repr(error) else "Start it, or correct its URL."
            )
            return f"The upstream does not answer at {health}: {error}. {remedy}"
        remedy = "Set VLLM_API_KEY to its key." if status in (401, 403) else "Is it a vLLM that has started?"
        return None if status == 200 else f"The upstream answers {health} with {status}, not 200. {remedy}"


def parse_clusters(texts: Iterable[str], ca: Path | None) -> list[list[Upstream]]:
    """Like `parse_replicas`. URLs with commas between them are the replicas of one cluster."""
    groups = [group.split(",") for group in re.sub(r"\s*,\s*", ",", " ".join(texts)).split()]
    if not all(url for group in groups for url in group):
        raise ValueError("must have a URL on each side of a comma")
    replicas = iter(parse_replicas((url for group in groups for url in group), ca))
    return [[next(replicas) for _ in group] for group in groups]


def parse_replicas(texts: Iterable[str], ca: Path | None) -> list[Upstream]:
    """The replicas that the texts name, as URLs with spaces between them.

    The ValueError continues a sentence that starts with the flag.
    """
    replicas: dict[Address, Upstream] = {}
    for url in " ".join(texts).split():
        replica = Upstream.parse(url, ca)
        if replica.address in replicas:
            raise ValueError(f"names {replica.address} twice. Give each replica once")
        replicas[replica.address] = replica
    if ca and replicas and not any(replica.ca for replica in replicas.values()):
        raise ValueError("must be https where --upstream-ca is given")
    return list(replicas.values())
