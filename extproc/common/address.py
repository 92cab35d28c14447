"""Where a server listens."""

import errno
import ipaddress
import socket
from dataclasses import dataclass
from typing import Any

from extproc.common.problem import Problem


@dataclass(frozen=True)
class Address:
    """A host and a port, or the path of a unix socket and no port."""

    host: str
    port: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:") and text != "unix:":
            return cls(text.removeprefix("unix:").removeprefix("//"))
        return cls.parse_tcp(text)

    @classmethod
    def parse_tcp(cls, text: str) -> "Address":
        host, _, port = text.rpartition(":")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise ValueError("must have the form HOST:PORT")
        return cls(host.strip("[]"), int(port))

    def __str__(self) -> str:
        if self.port is None:
            return f"unix:{self.host}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_UNIX if self.port is None else socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_named(self) -> bool:
        """Whether its host must be looked up."""
        try:
            return self.port is not None and not ipaddress.ip_address(self.host)
        except ValueError:
            return True

    def for_envoy(self) -> dict[str, Any]:
        if self.port is None:
            return {"pipe": {"path": self.host}}
        return {"socket_address": {"address": self.host, "port_value": self.port}}

    def accepts(self) -> bool:
        with socket.socket(self.family) as probe:
            return probe.connect_ex(self.host if self.port is None else (self.host, self.port)) == 0

    def for_workers(self, count: int) -> list["Address"]:
        """An address for each worker: this one, and then PATH.1, PATH.2 and so on, or the next ports."""
        if self.port is None:
            return [self, *(Address(f"{self.host}.{index}") for index in range(1, count))]
        return [Address(self.host, self.port + index) for index in range(count)]

    def require_free(self, flag: str) -> None:
        """Raises a Problem if the address is in use.

        gRPC would take over a live unix socket in silence, and Envoy would report a busy port in many lines.
        """
        try:
            if self.port is not None:
                socket.create_server((self.host, self.port), family=self.family).close()
            elif self.accepts():
                raise OSError(errno.EADDRINUSE, "Address already in use")
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (")[0]
            raise Problem(f"Can't listen on {self}: {cause}. Choose another with {flag}.") from None
