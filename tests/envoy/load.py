"""Steady load on a test's own gateway."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice

from tests.common import salt_of

SENDERS = ("acme", "globex")


@contextmanager
def steady_load(site):
    """Yields the list of statuses, which grows. Afterwards, checks the salt of every body that the engine got."""
    stop, statuses = threading.Event(), []

    def send(who, slowly):
        client = site.new_client()
        body = b'{"who": "%s", "cache_salt": "mine"}' % who.encode()

        def pieces():  # an upload that is nearly always in flight
            yield body[:5]
            stop.wait(0.3)
            yield body[5:]

        for _ in islice(iter(lambda: stop.wait(0.01), True), 100_000):
            statuses.append(site.post(body=pieces() if slowly else body, who=who, client=client).status_code)

    with ThreadPoolExecutor(4) as pool:
        senders = [pool.submit(send, who, slowly) for who in SENDERS for slowly in (False, True)]
        try:
            yield statuses
        finally:
            stop.set()
    for sender in senders:
        sender.result()
    bodies = [seen.json for seen in site.engine.take() if "x-hold" not in seen.headers]
    assert len(bodies) == statuses.count(200)
    assert {(body["who"], body["cache_salt"]) for body in bodies} == {
        (who, salt_of(f"v1|prod|tenant|{who}")) for who in SENDERS
    }
