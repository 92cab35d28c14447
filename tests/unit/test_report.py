"""The page that `verify --report` writes."""

import html
import re
from dataclasses import replace

from extproc.verify.report import render
from extproc.verify.results import Check, Result, Timings, Untested, Verdict

GLANCE = Timings([20, 21], [99, 101], [100, 102])
TIMED = replace(GLANCE, p_control=1e-9, p_leak=0.5, alpha=1e-7)
RESULT = Result(
    verdict=Verdict.ISOLATED,
    url="https://llm.example.com",
    model="small",
    models=["small", "large"],
    gaps=["Direct access to vLLM was not tested."],
    started="2026-03-04T05:06:07+00:00",
    seconds=12.3,
    requests=45,
    prompt_words=400,
    repeats=4,
    cache=[Check("chat, whole", Verdict.ISOLATED, "both ways"), Check("scoring", Verdict.NOT_TESTED, "not served")],
    exposure=[],
    assumptions=["the counts are true"],
    untested=[Untested("scoring", "not served")],
    replicas=["10.0.0.1:8000", "10.0.0.2:8000"],
    long_prompt_words=1200,
    tenants={"A": "key id aaaa", "B": "key id bbbb"},
    endpoints=["/v1/chat/completions"],
    saltgate_seen=True,
    strict=False,
)


def sections(**changes):
    """The text under each heading. What comes before the first is under "top"."""
    parts = re.split(r"<h2[^>]*>(.*?)</h2>", render(replace(RESULT, **changes)).partition("<body>")[2])
    texts = [" ".join(html.unescape(re.sub("<[^>]*>", " ", part)).split()) for part in ["top", *parts]]
    return dict(zip(texts[::2], texts[1::2], strict=True))


def test_the_top_gives_the_verdict_with_its_caveat_and_the_facts_of_the_run():
    page = sections()
    for fact in (
        "isolated, assuming that the counts are true",
        "from the other's. Direct access to vLLM was not tested. Deployment",
        "Models small, large",
        "prompts of up to 1,200 words",
        "https://llm.example.com",
        "2026-03-04 05:06 UTC",
        "A (key id aaaa) and B (key id bbbb)",
        "sent to 2: 10.0.0.1:8000, 10.0.0.2:8000",
        "Tested chat Endpoints The prompt cache was probed on /v1/chat/completions. Length",
        "Assumptions That the counts are true.",
    ):
        assert fact in page["top"]
    assert "scoring not served" in page["Not tested"]


def test_what_was_not_seen_is_not_claimed():
    top = sections(replicas=[], assumptions=[], saltgate_seen=False)["top"]
    assert "Replicas Unknown" in top
    assert "nothing shows that saltgate is on the path" in top


def test_on_a_fleet_the_leak_comes_first_with_its_replica_and_the_plots_are_few():
    sound = [Check(f"all cases, on r{number}", Verdict.ISOLATED, "", timings=TIMED) for number in range(14)]
    doubt = Check("batch", Verdict.INCONCLUSIVE, "unclear", timings=GLANCE)
    page = sections(cache=[*sound, doubt, Check("chat", Verdict.LEAK, "hit", timings=TIMED, replica="r7")])
    assert re.fullmatch("Check Verdict Evidence chat r7 leak hit .* batch inconclusive unclear", page["Findings"])
    assert re.findall(r"\w+: (\w+)", page["Time to first token"].partition("never sent")[2]) == [
        "leak",
        *["isolated"] * 3,
    ]
    assert "4 of the 15 timings" in page["Time to first token"]


def test_text_stays_text_and_the_page_needs_no_other_file():
    text = r"<script>$\nonsense$</script>"
    check = Check(text, Verdict.LEAK, text, timings=TIMED, replica=text + "2")
    everywhere = {
        "url": text,
        "models": [text],
        "gaps": [text],
        "replicas": [text],
        "assumptions": [text],
        "tenants": {"A": text},
    }
    page = render(replace(RESULT, cache=[check], untested=[Untested(text, text)], **everywhere))
    assert "<script" not in page
    assert html.escape(text) in re.search("<svg.*</svg>", page, re.DOTALL)[0]
    assert not re.search(r'(src|href)="(?!#)|url\((?!#)|@import', page)
