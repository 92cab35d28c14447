"""What a gateway can't do for vLLM: guard.py, grammars.py and public_prompts.py.

vLLM calls `register` in each of its processes. It only logs a plugin that fails to import, but stops for one that
raises. So nothing is imported here until then.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

__version__ = "0.2.0"
_is_registered = False


class CannotStart(RuntimeError):
    """Its text names the cause."""


@contextmanager
def _relying_on(what: str) -> Iterator[None]:
    try:
        yield
    except CannotStart:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise CannotStart(f"saltgate-vllm can't work with this vLLM's {what} ({cause}). Upgrade the plugin.") from error


def register() -> None:
    global _is_registered
    if _is_registered:
        return
    with _relying_on("modules"):
        from vllm.v1.structured_output import StructuredOutputManager

        from saltgate_vllm import grammars, public_prompts

        entries = public_prompts.read_file()
        grammars.install()
        public_prompts.install()
    make_manager = StructuredOutputManager.__init__

    # Each engine makes one manager, once it knows its block size and before it takes a request.
    @wraps(make_manager)
    def start_engine(manager: Any, vllm_config: Any) -> None:
        make_manager(manager, vllm_config)
        with _relying_on("grammars"):
            make_manager(spare := object.__new__(StructuredOutputManager), vllm_config)
            grammars.prove(spare)
        with _relying_on("block hashes"):
            public_prompts.prove()
        with _relying_on("renderer"):
            public_prompts.declare(entries, vllm_config)

    StructuredOutputManager.__init__ = start_engine
    _is_registered = True


def __getattr__(name: str) -> object:
    """vLLM looks the guard up while it starts, but makes one only later, when an error would no longer stop it."""
    if name != "Guard":
        raise AttributeError(name)
    from saltgate_vllm import guard

    if getattr(sys.modules.get("vllm.plugins"), "plugins_loaded", False):
        if not _is_registered:
            raise CannotStart(
                "vLLM has not loaded saltgate-vllm. Install it with pip, and list saltgate in VLLM_PLUGINS."
            )
        guard.read_key()
    return guard.Guard
