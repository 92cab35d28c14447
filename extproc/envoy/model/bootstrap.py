"""The file that Envoy starts with, and the dump of its admin interface."""

from extproc.envoy.message import Extension, Message, many, one
from extproc.envoy.model.clusters import Cluster, LoadAssignment
from extproc.envoy.model.common import Address, Named
from extproc.envoy.model.listeners import Listener
from extproc.envoy.model.routes import RouteTable


class StaticResources(Message):
    listeners = many(Listener)
    clusters = many(Cluster)


class DynamicResources(Message):
    lds_config = one(Message)
    cds_config = one(Message)


class Admin(Message):
    address = one(Address)


class LayeredRuntime(Message):
    layers = many(Message)


class Bootstrap(Extension):
    kinds = ("envoy.config.bootstrap.v3.Bootstrap",)
    node = one(Message)
    admin = one(Admin)
    static_resources = one(StaticResources)
    dynamic_resources = one(DynamicResources)
    layered_runtime = one(LayeredRuntime)
    bootstrap_extensions = many(Named)


class BootstrapDump(Extension):
    kinds = ("envoy.admin.v3.BootstrapConfigDump",)
    bootstrap = one(Bootstrap)


class DumpedListener(Message):
    listener = one(Listener)


class DynamicListener(Message):
    active_state = one(DumpedListener)
    warming_state = one(DumpedListener)


class ListenersDump(Extension):
    kinds = ("envoy.admin.v3.ListenersConfigDump",)
    static_listeners = many(DumpedListener)
    dynamic_listeners = many(DynamicListener)


class DumpedCluster(Message):
    cluster = one(Cluster)


class ClustersDump(Extension):
    kinds = ("envoy.admin.v3.ClustersConfigDump",)
    static_clusters = many(DumpedCluster)
    dynamic_active_clusters = many(DumpedCluster)
    dynamic_warming_clusters = many(DumpedCluster)


class DumpedRoutes(Message):
    route_config = one(RouteTable)


class RoutesDump(Extension):
    kinds = ("envoy.admin.v3.RoutesConfigDump",)
    dynamic_route_configs = many(DumpedRoutes)


class DumpedEndpoints(Message):
    endpoint_config = one(LoadAssignment)


class EndpointsDump(Extension):
    kinds = ("envoy.admin.v3.EndpointsConfigDump",)
    static_endpoint_configs = many(DumpedEndpoints)
    dynamic_endpoint_configs = many(DumpedEndpoints)


class ConfigDump(Extension):
    kinds = ("envoy.admin.v3.ConfigDump",)
    configs = many(Extension)
