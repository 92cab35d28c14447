"""Changes a shipped config, and runs `saltgate check` on it in this process."""

from click.testing import CliRunner

from extproc.commands.cli import main
from extproc.envoy.check import check
from extproc.envoy.config import ConfigFile
from tests.configs import EnvoyConfig
from tests.envoy.mistakes import TYPE
from tests.examples import patched_example


def start(example=None):
    return EnvoyConfig(example and patched_example(example))


def rules(config, clusters=()):
    (read,) = ConfigFile(config.dump(), "envoy.yaml").configs
    return {finding.rule for finding in check(read, clusters)}


def rules_of(path):
    (read,) = ConfigFile(path.read_bytes(), path.name).configs
    return [finding.rule for finding in check(read)]


def invoke(content, *flags):
    return CliRunner().invoke(main, ["check", "-", *flags], input=content, catch_exceptions=False)


def typed(extension, message, **fields):
    return {"@type": f"{TYPE}filters.http.{extension}.v3.{message}", **fields}


def named(config, name):
    return next(each for each in config.manager["http_filters"] if each["name"] == name)


def put(position, name, **fields):
    return lambda c: c.manager["http_filters"].insert(position, {"name": name, **fields})


def before(extension, message, **fields):
    return put(0, extension, typed_config=typed(extension, message, **fields))


def after(extension, message, **fields):
    return put(-1, extension, typed_config=typed(extension, message, **fields))


def cluster(**fields):
    return lambda c: c.bootstrap["static_resources"]["clusters"].append(fields)


def config_on(route, name, config):
    return lambda c: c.routes[route].setdefault("typed_per_filter_config", {}).update({name: config})


def both(*edits):
    return lambda c: [edit(c) for edit in edits]
