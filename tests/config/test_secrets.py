"""Which settings are secrets, and where they may stand."""

import gin
import pytest

import trainer
from trainer.config.loading import (
    bindings_of_the_job,
    find_secrets,
    masked_text,
    resolved_text,
    spelled_settings,
)
from trainer.redaction import mask_message

SECRET = "Zq7-invented-4Xw"


@gin.configurable
def uploader(**settings):
    return settings


def load(name, value, *more):
    return trainer.load_config([], [f"uploader.{name}={value}", *more])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "'S'") for name in ("password", "db_pass", "token", "hf_token", "telegram_token", "apiKey")),
        *((name, "'S'") for name in ("OPENAI_API_KEY", "client_secret", "comet_key", "key", "webhook_url")),
        ("auth", "('me', 'S')"),
        ("api_keys", "['S']"),
        ("uri", "'postgresql://me:S@db:5432/runs'"),
        ("uri", "'https://me:a@b/S@host/runs'"),
        ("uri", "'https://S@host/runs'"),
        ("uri", "'https://host/runs?page=2&access_token=S&x=1'"),
        ("uri", "'https://host/blob?sv=1&sig=S'"),
        ("uri", "'https://hooks.slack.com/services/T1/B2/S'"),
        ("connection", "'Server=db;User=me;Password=S;'"),
        ("options", "{'retries': 3, 'hub': [{'token': 'S'}]}"),
        ("options", '\'{"api_key": "S"}\''),
        ("headers", "{'Authorization': 'Bearer S'}"),
        ("headers", "[('X-Api-Key', 'S')]"),
        ("arguments", "['--verbose', '--password', 'S']"),
        ("command", "'curl -H \"Authorization: Basic S\" host'"),
        ("anything", "'sk-proj-0123456789S'"),
    ],
)
def test_a_secret_is_only_in_the_file_that_gives_the_job_again(name, value):
    def spelled_with(secret):
        return value.replace("Server", "server").replace("S", secret)

    config = load(name, spelled_with(SECRET))
    wanted = uploader()
    assert SECRET not in f"{masked_text(config)} {spelled_settings(config)} {bindings_of_the_job(config)}"
    assert SECRET not in mask_message(f"Refused: {wanted}", find_secrets(config).values)
    assert bindings_of_the_job(load(name, spelled_with("Ab3-rotated-9Yv"))) == bindings_of_the_job(config)
    trainer.load_config([], [resolved_text(config)])
    assert uploader() == wanted


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 64),
        ("pad_token", "endoftext"),
        ("marker_token", "<|marker_of_turn|>"),
        ("yes_token", "yes"),
        ("special_tokens", ["beginning", "conclusion"]),
        ("token", 50256),
        ("use_auth_token", True),
        ("tokenizer", "org/tokenizer-2024"),
        ("response_key", "chosen_response"),
        ("password_column", "typed_in"),
        ("second_pass", 2),
        ("author", "Someone Else"),
        ("labels", ["password", "billing"]),
        ("class_ids", {"password": 3}),
        ("prompt", "Basic arithmetic. Reset my password: how?"),
        ("uri", "https://host:8080/org/name@main?page=2"),
    ],
)
def test_other_settings_are_shown_and_belong_to_the_job(name, value):
    config = load(name, repr(value))
    assert bindings_of_the_job(config) == {f"uploader.{name}": repr(value)}
    assert masked_text(config) == resolved_text(config)
    assert not find_secrets(config).values


def test_what_stands_beside_a_secret_is_still_part_of_the_job():
    config = load("options", {"margin": 0.2, "token": SECRET}, f"uploader.password={SECRET!r}")
    assert bindings_of_the_job(config) == {"uploader.options": "{'margin': 0.2, 'token': '***'}"}
    assert [find_secrets(config).is_secret(*binding) for binding in config.own_bindings] == [False, True]


def test_secrets_that_come_through_macros():
    macros = [f"HUB_TOKEN={SECRET!r}", "WORD='other-invented'", "uploader.options={'password': %WORD}"]
    config = load("login", "%HUB_TOKEN", *macros)
    assert "invented" not in f"{masked_text(config)} {bindings_of_the_job(config)}"
    assert find_secrets(config).values == {SECRET, "other-invented"}
    trainer.load_config([], [resolved_text(config)])
    assert uploader() == {"login": SECRET, "options": {"password": "other-invented"}}


def test_messages_lose_the_secrets_of_the_environment_and_of_mistyped_flags(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", SECRET)
    monkeypatch.setenv("PWD", "/some/long/folder")
    assert mask_message(f"{SECRET} failed in /some/long/folder") == "*** failed in /some/long/folder"
    with pytest.raises(trainer.UserError, match="not valid gin") as refusal:
        trainer.load_config([], ["uploader.api_key=unquoted-invented"])
    assert "unquoted-invented" not in str(refusal.value)
