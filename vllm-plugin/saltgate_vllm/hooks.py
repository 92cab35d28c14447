"""How the plugin refuses to start. It changes vLLM's internals, so a hook that has moved must not go unseen."""

from collections.abc import Iterator
from contextlib import contextmanager


class CannotStart(RuntimeError):
    """Stops vLLM while it starts. Its text names the cause."""


@contextmanager
def relying_on(what: str) -> Iterator[None]:
    """Turns any error in the block into a `CannotStart` that names the part of vLLM, such as "block hashes"."""
    try:
        yield
    except CannotStart:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CannotStart(f"saltgate-vllm can't work with this vLLM's {what} ({cause}). Upgrade the plugin.") from error
