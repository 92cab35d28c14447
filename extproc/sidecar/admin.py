"""/metrics and /healthz on --admin. The supervisor serves them, so they answer even when a worker hangs."""

import threading
from collections.abc import Callable
from http.server import ThreadingHTTPServer

from prometheus_client import CollectorRegistry, MetricsHandler

from extproc.common.address import Address


def start(
    address: Address, registry: CollectorRegistry, before_scrape: Callable[[], None], is_healthy: Callable[[], bool]
) -> None:
    class Handler(MetricsHandler.factory(registry)):  # type: ignore[misc]
        timeout = 10

        def do_GET(self) -> None:
            if self.path.partition("?")[0] == "/metrics":
                before_scrape()
                super().do_GET()
            else:
                self.do_HEAD()

        def do_HEAD(self) -> None:
            self.send_response(404 if self.path.partition("?")[0] != "/healthz" else 200 if is_healthy() else 503)
            self.end_headers()

    class Server(ThreadingHTTPServer):
        address_family = address.family

        def handle_error(self, *_: object) -> None:
            """Stays silent, so that a scraper that hangs up puts no traceback among the JSON lines."""

    threading.Thread(target=Server((address.host, address.port or 0), Handler).serve_forever, daemon=True).start()
