"""Gives each salt its own cache of compiled grammars.

xgrammar's compiler caches whole grammars and single rules, so a fast reply shows that someone has sent that schema or
pattern. vLLM compiles in two steps: the manager has the request, and calls a backend that has the compilers. The first
step now notes the request, and the second runs on a copy of the backend that has its salt's own compilers.

A client can make as many salts as it likes, so room is made at the cost of the tenant that holds the most.
"""

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from inspect import getattr_static
from typing import Any

import xgrammar
from vllm import envs
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_outlines import OutlinesBackend
from vllm.v1.structured_output.backend_xgrammar import XgrammarBackend

from saltgate_vllm.caller import Caller, caller_of

MOST_SALTS = 1024
_TOOL_GRAMMARS = "vllm.parser.response_template_grammar"
_request: ContextVar[Any] = ContextVar("request")  # it has no default, so compiling without a request fails


@dataclass
class _Scoped:
    backend: Any
    owner: Caller
    size: int = 0


class Caches:
    """One backend's copies. Together they stay within vLLM's own bound on bytes, and ours on their number."""

    def __init__(self, backend: Any) -> None:
        self.bound, self.size = envs.VLLM_XGRAMMAR_CACHE_MB * 2**20, 0
        self.by_salt: OrderedDict[str | None, _Scoped] = OrderedDict()
        self._lock = threading.Lock()
        self._backend = backend
        self._vocabularies = {  # a compiler tells its vocabulary only through something that it has compiled
            name: compiler.compile_grammar('root ::= "a"').tokenizer_info
            for name, compiler in _compilers(backend).items()
        }

    def backend_of(self, salt: str | None, caller: Caller) -> Any:
        with self._lock:
            if salt not in self.by_salt:
                self.by_salt[salt] = _Scoped(backend := copy.copy(self._backend), caller)
                for name, vocabulary in self._vocabularies.items():
                    setattr(backend, name, xgrammar.GrammarCompiler(vocabulary, cache_limit_bytes=self.bound // 4))
            self.by_salt.move_to_end(salt)
            return self.by_salt[salt].backend

    def trim(self, grown: str | None) -> None:
        with self._lock:
            if scoped := self.by_salt.get(grown):
                size = sum(compiler.get_cache_size_bytes() for compiler in _compilers(scoped.backend).values())
                self.size, scoped.size = self.size + size - scoped.size, size
            while len(self.by_salt) > MOST_SALTS:
                self._evict(lambda _: 1)
            while 0 <= self.bound < self.size:
                self._evict(lambda scoped: scoped.size)

    def _evict(self, cost: Callable[[_Scoped], int]) -> None:
        """Drops the cache used longest ago of the tenant whose caches cost the most for its weight."""
        held: defaultdict[str, float] = defaultdict(float)
        for scoped in self.by_salt.values():
            held[scoped.owner.tenant] += cost(scoped) / scoped.owner.weight
        tenant = max(held, key=held.__getitem__)
        oldest = next(salt for salt, scoped in self.by_salt.items() if scoped.owner.tenant == tenant)
        self.size -= self.by_salt.pop(oldest).size


def _compilers(backend: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(backend).items() if isinstance(value, xgrammar.GrammarCompiler)}


def install() -> None:
    create_grammar = StructuredOutputManager._create_grammar
    is_static = isinstance(getattr_static(StructuredOutputManager, "_create_grammar"), staticmethod)
    make_backend, compile_with_xgrammar = XgrammarBackend.__post_init__, XgrammarBackend.compile_grammar
    compile_with_outlines = OutlinesBackend.compile_grammar

    @wraps(create_grammar)
    def noting_the_request(*arguments: Any) -> Any:
        token = _request.set(arguments[0 if is_static else 1])
        try:
            return create_grammar(*arguments)
        finally:
            _request.reset(token)

    def with_caches(backend: Any) -> None:
        make_backend(backend)
        backend.saltgate_caches = Caches(backend)

    def with_own_compilers(backend: Any, *arguments: Any, **options: Any) -> Any:
        caches, request = backend.saltgate_caches, _request.get()
        try:
            scoped = caches.backend_of(request.cache_salt, caller_of(request))
            return compile_with_xgrammar(scoped, *arguments, **options)
        finally:
            caches.trim(request.cache_salt)

    def without_a_cache(backend: Any, *arguments: Any, **options: Any) -> Any:
        """Compiles a grammar with Outlines, past its cache.

        vLLM falls back to Outlines for a few schemas. Its third choice, guidance, caches nothing.
        """
        scoped = copy.copy(backend)
        scoped.cache = {}
        return compile_with_outlines(scoped, *arguments, **options)

    StructuredOutputManager._create_grammar = staticmethod(noting_the_request) if is_static else noting_the_request
    XgrammarBackend.__post_init__, XgrammarBackend.compile_grammar = with_caches, with_own_compilers
    OutlinesBackend.compile_grammar = without_a_cache
    _forget_tools()


def _forget_tools() -> None:
    """Takes off the caches in which vLLM 0.36 notes, for everyone, what it has found out about a tool's schema."""
    if find_spec(_TOOL_GRAMMARS):
        module = import_module(_TOOL_GRAMMARS)
        for name, value in list(vars(module).items()):
            if hasattr(value, "cache_info") and value.__module__ == _TOOL_GRAMMARS:
                setattr(module, name, value.__wrapped__)


def prove(manager: Any) -> None:
    """Sends requests through a spare manager, and sees that each salt fills a cache of its own."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.v1.request import Request

    letters = Tokenizer(models.BPE({"a": 0, "b": 1, "</s>": 2}, []))
    manager.tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>")
    manager._use_async_grammar_compilation = False

    for salt in ("one", "two"):
        params = StructuredOutputsParams(regex="ab")
        params._backend = "xgrammar"
        request = Request(salt, [0], SamplingParams(max_tokens=1, structured_outputs=params), None, cache_salt=salt)
        manager.grammar_init(request)
    backend = manager._get_backend("xgrammar") if hasattr(manager, "_get_backend") else manager.backend
    caches = backend.saltgate_caches
    if caches.bound and not caches.by_salt["one"].size == caches.by_salt["two"].size > 0:
        raise AssertionError("two salts did not each compile a grammar of their own")
