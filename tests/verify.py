"""Runs `saltgate verify`. It stays in this process, which spares each run the import of scipy."""

import json

from click.testing import CliRunner

from extproc.commands.cli import main
from tests.people import KEYS

CODES = {"isolated": 0, "leak": 1, "inconclusive": 3}


def invoke(url, *flags, a=KEYS["alice"], b=KEYS["globex"], colleague=""):
    env = {"KEY_TENANT_A": a, "KEY_TENANT_B": b, "KEY_COLLEAGUE": colleague}
    return CliRunner().invoke(main, ["verify", url, *map(str, flags)], env=env, catch_exceptions=False)


def verify(url, *flags, **keys):
    run = invoke(url, "--json", *flags, **keys)
    assert run.stdout, run.stderr
    result = json.loads(run.stdout)
    assert run.exit_code == CODES[result["verdict"]]
    for check in result["cache"] + result["exposure"]:  # pytest shows this beside a failure
        if check["verdict"] in ("inconclusive", "leak"):
            print(check["verdict"], check["replica"], check["name"], check["detail"], sep=": ")
    return result | {"stderr": run.stderr}


def named(result, verdict, section="cache"):
    return [check["name"] for check in result[section] if check["verdict"] == verdict]
