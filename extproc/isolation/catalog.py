"""Which models there are, and which of them one caller may use.

A LoRA adapter is a model too, and holds one customer's data. vLLM can load an adapter that it doesn't list as soon as
a request names it. So wherever we can, we allow the names that we know and refuse all others.
"""

from collections.abc import Collection, Mapping, Sequence

from msgspec import Struct

from extproc.isolation.identity import ALL_MODELS, Identity, Tenants

MAX_NAME_BYTES = 256


def is_model_name(text: str) -> bool:
    return (
        0 < len(text) <= MAX_NAME_BYTES
        and len(data := text.encode(errors="replace")) <= MAX_NAME_BYTES
        and data.decode() == text
    )


class Model(Struct, frozen=True):
    """What we pass on of an entry in vLLM's list. That leaves out `root`, which is a path on vLLM's disk."""

    id: str
    created: int = 0
    owned_by: str = "vllm"
    parent: str | None = None
    """An adapter's base model."""
    max_model_len: int | None = None


class Catalog(Struct, frozen=True):
    """The sidecar's copy of vLLM's lists."""

    models: Mapping[str, Model]
    base_models: tuple[str, ...]
    is_complete: bool
    """Whether every cluster has answered since the sidecar started."""

    @classmethod
    def merge(cls, lists: Sequence[Sequence[Model] | None], adapters: Collection[str] = ()) -> "Catalog":
        """One catalog from the lists of all clusters.

        `lists` has one item for each cluster, which is None until that cluster has answered. `adapters` are names that
        a replica may still serve as adapters, though it no longer says so.
        """
        models: dict[str, Model] = {}
        for entries in lists:
            for model in entries or ():
                if model.id not in models or model.parent is not None:  # an adapter anywhere is an adapter
                    models[model.id] = model
        base_models = tuple(name for name, model in models.items() if model.parent is None and name not in adapters)
        return cls(models, base_models, is_complete=None not in lists)

    def has_no_base_model_but(self, names: Collection[str]) -> bool:
        return self.is_complete and all(name in names for name in self.base_models)


class Only(Struct, frozen=True):
    """The caller may use these models and no others."""

    names: tuple[str, ...]
    may_be_more: bool = False
    """A cluster has yet to say which base models it has."""
    has_default: bool = False
    """The model that vLLM picks for a request that names none is sure to be one of them."""


class AllBut(Struct, frozen=True):
    """The caller may use any model but these."""

    names: Collection[str] = ()

    @property
    def has_default(self) -> bool:
        """Whether a request may name no model. Not if any name is closed, since vLLM might pick that one."""
        return not self.names


Access = Only | AllBut


def access_of(identity: Identity, tenants: Tenants, catalog: Catalog | None) -> Access:
    """The models that a caller may name.

    `catalog` is None in a sidecar without --upstream, which can't tell a base model from an adapter.
    """
    if identity.policy.models is not None:
        return Only(identity.policy.models)
    common = tenants.defaults.models
    if common == ALL_MODELS:
        return AllBut()
    if isinstance(common, tuple):
        return Only(common, has_default=catalog is not None and catalog.has_no_base_model_but(common))
    if catalog is not None:
        return Only(catalog.base_models, may_be_more=not catalog.is_complete, has_default=True)
    return AllBut(tenants.listed_models)


def allows(access: Access, name: str) -> bool:
    return name in access.names if isinstance(access, Only) else name not in access.names
