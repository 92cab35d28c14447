import pytest

from extproc.isolation.identity import Source
from extproc.isolation.refusal import Refusal
from extproc.isolation.scope import Scope
from extproc.isolation.settings import Settings


def test_metadata_is_laid_over_the_defaults_and_other_keys_are_ignored():
    defaults = Settings(scope=Scope.user, open=frozenset(["models"]), deployment="eu")
    metadata = [("user-agent", "x"), ("saltgate-open", "none"), ("saltgate-path-prefix", "/llm/")]
    assert defaults.override(metadata) == Settings(scope=Scope.user, deployment="eu", path_prefix="/llm")


def test_spaces_part_the_keys_of_a_metadata_source():
    settings = Settings().override([("saltgate-tenant", "metadata:ns jwt https://example.com/org")])
    assert settings.tenant == Source("metadata", ("ns", "jwt", "https://example.com/org"))


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ("saltgate-scoop", "user"),
        ("saltgate_scope", "user"),
        ("saltgate-client_salt", "narrow"),
        ("saltgate-scope", "everyone"),
        ("saltgate-scope", ""),
        ("saltgate-deployment", "a|b"),
        ("saltgate-deployment", "%REQ(x-a)%"),
        ("saltgate-tenant", "none"),
        ("saltgate-tenant", "metadata:namespace-alone"),
        ("saltgate-tenant", "header:"),
        ("saltgate-tenant", "header:authorization"),
        ("saltgate-user", "api-key"),
        ("saltgate-client-salt", "keep"),
        ("saltgate-open", "models,metrics"),
        ("saltgate-drop", "priority session_id"),
        ("saltgate-path-prefix", "llm"),
    ],
)
def test_a_bad_setting_is_a_500_that_names_it(key, text):
    with pytest.raises(Refusal, match=key) as caught:
        Settings().override([(key, text)])
    assert caught.value.status == 500


def test_a_setting_with_two_values_is_refused():
    with pytest.raises(Refusal, match="twice"):
        Settings().override([("saltgate-scope", "user"), ("saltgate-scope", "none")])
