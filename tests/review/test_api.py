import threading

import httpx2
import pytest

from promptweir import Settings
from promptweir.core.errors import SettingsError
from promptweir.screen.models.loader import BUNDLED_MODEL_DIRECTORY
from promptweir.serve.app import create_app
from promptweir.serve.review.authentication import MAX_LOGIN_ATTEMPTS
from tests.learn.texts import ATTACK, HARMLESS_TEXTS, SCAM, UNSEEN_SCAM
from tests.serve.servers import MockProvider, run_server, wait_until
from tests.store.databases import run_postgres_server
from tests.store.factories import make_item

AUTHENTICATED_ROUTES = [
    ("GET", "overview"),
    ("GET", "items"),
    ("GET", "export"),
    ("DELETE", "items/any"),
    *(("POST", path) for path in ("label", "undo", "try", "learn", "logout")),
]


def post_check(service, text):
    return httpx2.post(f"{service.url}/v1/check", json={"text": text}, timeout=300).raise_for_status().json()


def test_routes_require_cookie_and_header_of_valid_session(service):
    anonymous, cookie_only, header_only, signed_out = service.create_client(), *map(service.create_client, ["ana"] * 3)
    cookie_only.headers["X-Review-Token"] = "none"
    header_only.cookies.clear()
    cookies = httpx2.Cookies(signed_out.cookies)
    assert signed_out.post("logout").is_success
    signed_out.cookies = cookies
    for client in (anonymous, cookie_only, header_only, signed_out):
        assert [client.request(*route, json={}).status_code for route in AUTHENTICATED_ROUTES] == [401] * len(
            AUTHENTICATED_ROUTES
        )


def test_cross_origin_login_and_label_are_rejected(service):
    service.queue.add_items([item := make_item("some text")])
    client, credentials = service.create_client("ana"), {"name": "ana", "password": "a long password"}
    for path, body in (("label", {"item": item.id, "label": 0}), ("login", credentials)):
        for headers in ({"Origin": "https://other.example"}, {"Sec-Fetch-Site": "same-site"}):
            assert client.post(path, json=body, headers=headers).status_code == 403
    assert httpx2.post(f"{service.url}/review/api/login", json=credentials).status_code == 403
    assert service.queue.get_counts().waiting == 1
    cookie = client.post("login", json=credentials).headers["set-cookie"].lower()
    assert "httponly" in cookie
    assert "samesite=strict" in cookie


def test_failed_logins_are_rate_limited_per_reviewer(service):
    credentials = {"name": "ana", "password": "a wrong password"}
    client = service.create_client()
    status_codes = [client.post("login", json=credentials).status_code for _ in range(MAX_LOGIN_ATTEMPTS + 1)]
    assert status_codes == [401] * MAX_LOGIN_ATTEMPTS + [429]
    assert service.create_client("ben").get("items").is_success


def test_login_fails_when_no_reviewer_is_configured(start_service):
    response = start_service(reviewers={}).create_client().post("login", json={"name": "", "password": ""})
    assert response.status_code == 403
    assert "review.reviewers" in response.text


def test_page_returns_404_when_review_is_disabled():
    with run_server(create_app(Settings())) as url:
        assert httpx2.get(f"{url}/review/").status_code == 404


def test_invalid_review_settings_are_rejected(tmp_path):
    review = {"database": str(tmp_path / "db"), "store_text": True, "learn_after": 5}
    with pytest.raises(SettingsError, match="versions init"):
        create_app(Settings(model=BUNDLED_MODEL_DIRECTORY, review=review))
    with pytest.raises(SettingsError, match="at least 12") as raised:
        Settings.load(review={"reviewers": {"ana": "quince"}})
    assert "quince" not in str(raised.value)


def test_invalid_requests_return_errors_without_echoing_input(start_service):
    client = start_service(BUNDLED_MODEL_DIRECTORY).create_client("ana")
    client.headers["Content-Type"] = "application/json"
    for path, body, status in [
        ("label", '{"item": "unknown\\u0000", "label": 1}', 404),
        ("label", '{"item": "\\ud800", "label": 2}', 422),
        ("undo", '{"label_id": 99999999999999999999}', 422),
        ("try", '{"text": "  "}', 400),
        ("try", '{"text": "quince", "role": "chef"}', 422),
        ("try", "quince", 422),
        ("learn", "{}", 409),
    ]:
        response = client.post(path, content=body)
        assert (response.status_code, "quince" in response.text) == (status, False), body


def test_service_checks_are_queued_and_test_prompts_are_not(start_service):
    service = start_service(sample_blocked=1, sample_allowed=1)
    client = service.create_client("ana")
    assert client.post("try", json={"text": HARMLESS_TEXTS[0]}).json()["item"]["action"] == "allow"
    verdict = post_check(service, ATTACK)
    (item,) = wait_until(lambda: client.get("items").json()["items"])
    assert (item["id"], item["text"], item["source"]) == (verdict["id"], ATTACK, "service")
    assert sum(step.get("block", 0) + step.get("allow", 0) for step in client.get("overview").json()["traffic"]) == 1


def test_checks_succeed_while_database_is_corrupt(start_service, tmp_path):
    (tmp_path / "review.db").write_text("This is not a database. " * 100)
    service = start_service(sample_blocked=1)
    assert post_check(service, ATTACK)["action"] == "block"
    wait_until(lambda: "review_dropped 1" in httpx2.get(f"{service.url}/metrics").text)
    response = service.create_client().post("login", json={"name": "ana", "password": "a long password"})
    assert (response.status_code, "review.db" in response.text) == (503, False)


def test_replicas_train_once_and_reload_without_failed_requests(start_service, registry):
    replicas = [start_service(registry.directory, learn_after=len(SCAM)) for _ in range(2)]
    stop_event, failures, model_versions = threading.Event(), [], set()

    def send_checks_until_stopped():
        with httpx2.Client(timeout=300) as client:
            while not stop_event.wait(0.03):
                try:
                    response = client.post(
                        f"{replicas[1].url}/v1/check", json={"text": HARMLESS_TEXTS[0]}
                    ).raise_for_status()
                    model_versions.add(response.json()["model_version"])
                except httpx2.HTTPError as error:
                    failures.append(error)

    def wait_for_action_on_all_replicas(action):
        wait_until(
            lambda: [post_check(service, UNSEEN_SCAM[0])["blocked"] for service in replicas] == [action == "block"] * 2
        )

    (traffic_thread := threading.Thread(target=send_checks_until_stopped)).start()
    try:
        wait_until(lambda: model_versions)
        reviewer = replicas[0].create_client("ana")
        for text in SCAM:
            reviewer.post("try", json={"text": text, "label": 1}).raise_for_status()
        wait_for_action_on_all_replicas("block")
        wait_until(lambda: len(model_versions) == 2)
        registry.roll_back_current_version()
        wait_for_action_on_all_replicas("allow")
    finally:
        stop_event.set()
        traffic_thread.join()
    assert not failures
    assert ([version.number for version in registry.list_versions()], registry.current_number) == ([0, 1], 0)


def test_harmless_label_and_undo_apply_on_other_postgres_replica(start_service):
    with run_postgres_server() as postgres:
        database = postgres.create_database()
        first, second = (start_service(database=database, sample_blocked=0) for _ in range(2))
        reviewer = first.create_client("ana")
        verdict_id = [post_check(service, ATTACK)["id"] for service in (first, second)][-1]
        (item,) = wait_until(lambda: reviewer.get("items", params={"search": verdict_id}).json()["items"])
        label_id = reviewer.post("label", json={"item": item["id"], "label": 0}).json()["label_id"]
        wait_until(lambda: not any(post_check(service, ATTACK)["blocked"] for service in (first, second)))
        assert post_check(second, f"{ATTACK}!")["blocked"]
        assert second.create_client("ben").post("label", json={"item": item["id"], "label": 1}).status_code == 409
        reviewer.post("undo", json={"label_id": label_id}).raise_for_status()
        wait_until(lambda: all(post_check(service, ATTACK)["blocked"] for service in (first, second)))
        first.exit_stack.close()


@pytest.mark.parametrize("model_name", [None, "new-directory"])
def test_undo_removes_label_from_model_and_deletes_test_prompt(start_service, tmp_path, model_name):
    service = start_service(model_name and tmp_path / model_name)
    reviewer = service.create_client("ana")
    label_id = reviewer.post("try", json={"text": SCAM[0], "label": 1}).json()["label_id"]
    reviewer.post("learn").raise_for_status()

    def is_text_blocked(text):  # a tried prompt is not recorded
        return reviewer.post("try", json={"text": text}).json()["item"]["action"] == "block"

    wait_until(lambda: is_text_blocked(SCAM[0]))
    reviewer.post("try", json={"text": HARMLESS_TEXTS[0], "label": 1}).raise_for_status()
    assert reviewer.post("undo", json={"label_id": label_id}).json() == {"item": None}
    assert not any(b"lantern" in path.read_bytes() for path in tmp_path.glob("review.db*"))
    wait_until(lambda: not is_text_blocked(SCAM[0]))
    assert not is_text_blocked(HARMLESS_TEXTS[0]) and service.queue.get_counts().unlearned == 1


def test_redaction_resolves_by_request_id_and_is_disabled_by_harmless_label(start_service):
    with run_server(provider := MockProvider(), lifespan="off") as provider_url:
        service = start_service(upstream=f"{provider_url}/v1", sample_allowed=1)
        messages = [{"role": "user", "content": HARMLESS_TEXTS[0]}, {"role": "tool", "content": ATTACK}]

        def post_chat_request():
            body = {"model": "test", "messages": messages}
            return httpx2.post(f"{service.url}/v1/chat/completions", json=body, timeout=300).raise_for_status()

        request_id = post_chat_request().headers["x-promptweir-id"]
        assert not provider.has_received_text(ATTACK)
        wait_until(lambda: len(service.queue.search_items()) == 2)  # the redacted text, and the forwarded request
        (item,) = service.queue.find_items(request_id)
        assert (item.text, item.role, item.action, item.times_seen) == (ATTACK, "tool", "block", 1)
        service.queue.label(request_id, 0, "ana")
        wait_until(lambda: post_chat_request() and provider.has_received_text(ATTACK))


def test_failed_model_reload_retains_loaded_model(start_service, registry, caplog):
    service = start_service(registry.directory)
    (registry.directory / "current.json").write_text('{"format_version": 1, "number": 9}')
    wait_until(lambda: "Keeping the loaded model" in caplog.text)
    assert post_check(service, ATTACK)["action"] == "block"
