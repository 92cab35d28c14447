"""`make fuzz`: atheris looks for a body on which the fast path and the reference disagree."""

import json
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["extproc.isolation"]):
    from tests.unit.agreement import ADMISSIONS, took_fast_path

from tests.common import ROOT
from tests.unit.bodies import NESTED, RARE, TOP, TRICKY


def one_input(data):
    took_fast_path(data, ADMISSIONS[len(data) % len(ADMISSIONS)])


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    cases = [
        json.loads(line)["body"].encode() for line in (ROOT / "tests/cases/requests.jsonl").read_bytes().splitlines()
    ]
    for number, seed in enumerate(cases + TRICKY):
        (corpus / f"seed-{number}").write_bytes(seed)
    # The parsers are C and give no coverage, so the fuzzer is told JSON's words.
    words = [f'"{name}":' for name in NESTED + TOP + RARE]
    words += [
        r"\u0075",
        r"\ud83d",
        r"\ude00",
        r"\\",
        r"\"",
        "NaN",
        "-Infinity",
        "null",
        "true",
        "1e400",
        "-0",
        "9" * 20,
        "[{",
        "}]",
    ]
    lines = ('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in words)
    (dictionary := corpus.with_suffix(".dict")).write_text("".join(lines))
    atheris.Setup(
        [*sys.argv, f"-dict={dictionary}", "-max_len=900"], one_input
    )  # shorter than any parser's depth limit
    atheris.Fuzz()
