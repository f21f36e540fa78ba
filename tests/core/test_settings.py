import pytest

from promptweir import Settings
from promptweir.core.errors import SettingsError
from promptweir.core.policy import ActionThresholds, Policy


def write_settings_file(tmp_path, text):
    path = tmp_path / "promptweir.toml"
    path.write_text(text, encoding="utf-8-sig")
    return path


def test_precedence_is_arguments_then_environment_then_file(tmp_path, monkeypatch):
    path = write_settings_file(
        tmp_path, "max_chars = 1\ncache_size = 1\njoined_turns = 1\n[roles.tool.attack]\nblock_at = 0.7"
    )
    monkeypatch.setenv("PROMPTWEIR_CONFIG", str(path))
    monkeypatch.setenv("PROMPTWEIR_CACHE_SIZE", "2")
    monkeypatch.setenv("PROMPTWEIR_JOINED_TURNS", "2")
    monkeypatch.setenv("PROMPTWEIR_ROLES__TOOL__ATTACK__REVIEW_AT", "0.4")
    monkeypatch.setenv("PROMPTWEIR_TRUSTED_ROLES", "system, assistant")
    settings = Settings.load(joined_turns=3)
    assert (settings.max_chars, settings.cache_size, settings.joined_turns) == (1, 2, 3)
    assert settings.get_thresholds("tool") == {"attack": ActionThresholds(review_at=0.4, block_at=0.7)}
    assert settings.trusted_roles == ("system", "assistant")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("max_char = 5", "max_char: unknown key"),
        ("[roles.usr.attack]", "usr"),
        ("[roles.user.attack]\nblock = 0.5", "block: unknown key"),
        ("[roles.user.attack]\nblock_at = 50", "block_at"),
        ("[roles.user.attack]\nblock_at = nan", "block_at"),
        ("max_chars =", "TOML"),
        ("[policies.default]", "reserved"),
        ("[policies.Support]", "policies.Support"),
        ("[policies.support]\nmax_chars = 5", "policies.support.max_chars: unknown key"),
        ("[policies.support.tool_roles]\nsearch = 'system'", "tool_roles.search"),
        ("serve.api_key = 'quince'\n[policies.support]\napi_key = 'quince'", "default and support have the same"),
        ("[[allowlist]]\ntext = 'Hello'", "allowlist.0.reason"),
    ],
)
def test_invalid_file_error_includes_cause(tmp_path, text, cause):
    with pytest.raises(SettingsError, match=cause):
        Settings.load(write_settings_file(tmp_path, text))


def test_unknown_environment_variable_raises(monkeypatch):
    monkeypatch.setenv("PROMPTWEIR_MAXCHARS", "5")
    with pytest.raises(SettingsError, match="maxchars"):
        Settings.load()


@pytest.mark.parametrize("name", ["SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT", "PORT_80_TCP_ADDR", "API_SERVICE_HOST"])
def test_kubernetes_variables_are_ignored(monkeypatch, name):
    monkeypatch.setenv(f"PROMPTWEIR_{name}", "x")
    assert Settings.load() == Settings()


def test_paths_are_relative_to_settings_file(tmp_path):
    settings = Settings.load(write_settings_file(tmp_path, 'model = "ours"\nsignatures = ["a.toml"]'))
    assert (settings.model, settings.signatures) == (tmp_path / "ours", (tmp_path / "a.toml",))


def test_named_policy_inherits_unset_values(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPTWEIR_POLICIES__SUPPORT__API_KEY", "quince")
    text = """
        unchecked = "block"
        tool_roles.search = "trusted"
        roles.user.attack = { block_at = 0.7, review_at = 0.4 }
        allowlist = [{ text = "shared", reason = "test" }]
        serve.on_block = "refusal"

        [policies.support]
        shadow = true
        tool_roles.get_ticket = "user"
        roles.user.attack.block_at = 0.9
        allowlist = [{ text = "own", reason = "test", expires = 2999-01-01 }]
    """
    settings = Settings.load(write_settings_file(tmp_path, text))
    default, support = Policy.from_settings(settings), Policy.from_settings(settings, "support")
    assert (support.name, support.unchecked_action) == ("support", "block")
    assert support.thresholds["user"]["attack"] == ActionThresholds(review_at=0.4, block_at=0.9)
    assert support.tool_roles == {"search": "trusted", "get_ticket": "user"}
    assert [support.allowlist.contains_text(text, "user") for text in ("shared", "own")] == [True, True]
    assert [default.allowlist.contains_text(text, "user") for text in ("shared", "own")] == [True, False]
    serve_settings = settings.resolve_policy("support").serve
    assert (serve_settings.shadow, serve_settings.on_block, settings.serve.shadow) == (True, "refusal", False)
    assert settings.policies["support"].api_key[0].get_secret_value() == "quince"


def test_nan_score_blocks():
    assert ActionThresholds().decide_action(float("nan")) == "block"


def test_malformed_url_is_not_quoted():
    with pytest.raises(SettingsError, match="Percent-encode") as exception_info:
        Settings.load(serve={"alert_webhook": "https://ana:quince/jelly@example.com"})
    assert "quince" not in str(exception_info.value)
