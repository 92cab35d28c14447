"""What a gateway can't do for vLLM.

In vLLM's API server, guard.py checks the key and asks health.py, carrying.py hands the caller on to the engine,
admission.py shares out the queue, and vision_chunks.py scopes images. In the engine, grammars.py scopes compiled
grammars, and public_prompts.py shares the prompts that the operator has listed.

vLLM calls `register` in each of its processes. It only logs a plugin that fails to import, but stops for one that
raises. So nothing of vLLM is imported here until then.
"""

import sys
from functools import wraps
from typing import Any

from saltgate_vllm.hooks import CannotStart, relying_on

__version__ = "0.3.0"
_is_registered = False


def register() -> None:
    global _is_registered
    if _is_registered:
        return
    with relying_on("modules"):
        from vllm.v1.structured_output import StructuredOutputManager

        from saltgate_vllm import admission, carrying, grammars, public_prompts, sharing, vision_chunks

        entries = public_prompts.read_file()
        carrying.install()
        admission.install()
        vision_chunks.install()
        grammars.install()
        public_prompts.install()
    make_manager = StructuredOutputManager.__init__

    # Each engine makes one manager, once it knows its block size and before it takes a request.
    @wraps(make_manager)
    def start_engine(manager: Any, vllm_config: Any) -> None:
        make_manager(manager, vllm_config)
        with relying_on("grammars"):
            make_manager(spare := object.__new__(StructuredOutputManager), vllm_config)
            grammars.prove(spare)
        with relying_on("block hashes"):
            public_prompts.prove()
        with relying_on("media hashes"):
            vision_chunks.prove()
        with relying_on("renderer"):
            public_prompts.declare(entries, vllm_config)
        with relying_on("scheduler"):
            sharing.install(vllm_config)

    StructuredOutputManager.__init__ = start_engine
    _is_registered = True


def __getattr__(name: str) -> object:
    """Gives `Guard`, once it is known to work.

    vLLM looks the guard up while it starts, but makes one only later, when an error would no longer stop it.
    """
    if name != "Guard":
        raise AttributeError(name)
    from saltgate_vllm import admission, carrying, guard

    if getattr(sys.modules.get("vllm.plugins"), "plugins_loaded", False):
        if not _is_registered:
            raise CannotStart(
                "vLLM has not loaded saltgate-vllm. Install it with pip, and list saltgate in VLLM_PLUGINS."
            )
        guard.read_settings()
        with relying_on("requests"):
            carrying.prove()
        with relying_on("queue limits"):
            admission.prove()
    return guard.Guard
