"""Turns a description into Envoy's config. `up`, `render` and `check` all come here.

It starts from envoy/envoy.yaml, and writes in only what the description says. What follows from that, such as the
routes for stored responses or the header that a picker needs stripped, comes from the fixes of the requirements.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml
from msgspec.structs import replace

from extproc.common.address import Address
from extproc.common.problem import Problem
from extproc.envoy import shipped
from extproc.envoy.config import Config
from extproc.envoy.gateway import listener, replicas
from extproc.envoy.gateway.description import Description, Pool, Tls
from extproc.envoy.gateway.picker import add_picker
from extproc.envoy.gateway.tokens import Issuer, add_tokens
from extproc.envoy.patch import Options, apply_options
from extproc.envoy.requirements import settings
from extproc.envoy.survey import Survey
from extproc.yamltext.reading import Bare, copied

_OWN_PAIR = Tls("/etc/saltgate/tls/tls.crt", "/etc/saltgate/tls/tls.key")  # as in envoy/certificate.yaml


@dataclass(frozen=True)
class Host:
    """Where Envoy runs. The defaults are those of its own image."""

    admin: Address = Address("127.0.0.1", 9901)  # noqa: RUF009 (it is frozen)
    certificate_file: Path | None = None
    """Where `listener.certificate_file` is. Without it, Envoy reads the certificate only once."""
    system_ca: Path = Path("/etc/ssl/certs/ca-certificates.crt")
    has_current_envoy: bool = True
    may_have_other_gateways: bool = False


def render(description: Description, host: Host) -> Config:
    _require_complete(description)
    config = shipped.new_config()
    listener.set_admin(config, host.admin)
    _face_clients(config, description, host)
    _face_vllm(config, description, host)
    list(settings.apply(Survey(config), description.settings))
    if description.jwt:
        add_tokens(config, [_with_authorities(issuer, host) for issuer in description.jwt], description.takes_keys)

    sidecar, usage = description.sidecar, description.usage
    workers = sidecar.address.for_workers(sidecar.workers)
    apply_options(
        config, Options(list(description.clusters), workers, counts_usage=usage.enabled, usage_address=usage.address)
    )
    if description.pinned_services:
        replicas.use_pinned_services(config)
    listener.take_ipv4_too(config)
    return config


def _require_complete(description: Description) -> None:
    """Refuses a description that only `up` could run. `up` fills these fields in before it renders."""
    if not description.upstreams:
        raise Problem("upstreams must name at least one vLLM. Only `saltgate up` has a stand-in engine.")
    for name, address in (("listen", description.address), ("usage.listen", description.usage.address)):
        if address and address.is_named:
            raise Problem(f"{name} must have an IP address, such as 127.0.0.1 or [::], since Envoy binds no names.")


def _face_clients(config: Config, description: Description, host: Host) -> None:
    certificate = (host.certificate_file or _pair(description)) if description.tls else None
    listener.listen(config, description.address, certificate)
    listener.log_client(config, description.proxies_in_front)
    listener.set_shield(config, description.rate_limit)
    if host.may_have_other_gateways:
        listener.keep_port(config)
    if host.has_current_envoy:
        listener.shrink_buffers(config)
    if description.path_prefix:
        listener.serve_under(config, description.path_prefix)


def _face_vllm(config: Config, description: Description, host: Host) -> None:
    for name, group in description.clusters.items():  # first, since a pool starts as a copy of the default cluster
        if isinstance(group, Pool):
            replicas.add_pool(config, name, group.models)
    for name, group in description.clusters.items():
        upstreams = group.replicas(host.system_ca)
        if description.picker and group is description:
            add_picker(config, description.picker, upstreams[0])
        else:
            replicas.set_replicas(config, config.required_cluster(name), upstreams)
    if description.stores_responses:
        replicas.refuse_storing_in_pools(config)


def _with_authorities(issuer: Issuer, host: Host) -> Issuer:
    return replace(issuer, ca=str(host.system_ca)) if issuer.jwks_uri and not issuer.ca else issuer


def _pair(description: Description) -> Tls:
    return description.tls if isinstance(description.tls, Tls) else _OWN_PAIR


def files(description: Description, folder: Path) -> dict[str, bytes]:
    """All that Envoy's image needs, by name. Envoy must find them in `folder`."""
    certificate = folder.absolute() / "certificate.yaml"
    contents = {
        "envoy.yaml": dump(render(description, Host(certificate_file=certificate))),
        "run-envoy.sh": shipped.read("gateway/run-envoy.sh").encode(),
    }
    if description.tls:
        contents[certificate.name] = listener.certificate_file(_pair(description))
    return contents


def dump(config: Config) -> bytes:
    note = "# Written by saltgate, so changes here don't last. The commented original is envoy/envoy.yaml.\n"
    return (note + yaml.dump(copied(config.bootstrap.data), Dumper=_Dumper, sort_keys=False, width=200)).encode()


class _Dumper(yaml.CSafeDumper):
    """What had no quotes gets none, such as 0.9. Other text gets them wherever Envoy could read it as no text."""


def _bare(dumper: _Dumper, text: Bare) -> yaml.Node:
    return yaml.ScalarNode(dumper.resolve(yaml.ScalarNode, text, (True, False)), str(text))  # type: ignore[no-untyped-call]


def _text(dumper: _Dumper, text: str) -> yaml.Node:
    is_doubtful = re.fullmatch(r"[yYnN]|[-+.0-9]\w*", text)  # PyYAML would leave y, 0X1F and 1e3 bare
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, "'" if is_doubtful else None)


_Dumper.add_representer(Bare, _bare)
_Dumper.add_representer(str, _text)
