import socket

import pytest

from llmrun.cli import main
from llmrun.server.access import AccessPolicy
from tests.server.clients import API_KEY, CHAT, ORIGIN

ALLOWED_HOSTS = ["localhost", "LOCALHOST.:80", "127.0.0.1:1", "[::1]:1", "llm.example"]
FOREIGN_HOSTS = ["", "evil.example", "localhost.evil.example", "0.0.0.0", "192.0.2.1"]
MALFORMED_HOSTS = ["localhost@evil.example", "localhost:80:80", "[::1", "é"]


def get_startup_error(capsys, *arguments):
    with pytest.raises(SystemExit, match="1"):
        main(["serve", "./absent.gguf", *arguments])
    return capsys.readouterr().err


@pytest.mark.parametrize("host", ALLOWED_HOSTS + FOREIGN_HOSTS + MALFORMED_HOSTS)
def test_host_header_must_be_allowed(scripted_server, host):
    for path in ("/health", "/v1/models"):
        assert scripted_server.fetch_response(path, headers={"Host": host}).status == (
            200 if host in ALLOWED_HOSTS else 403
        )


@pytest.mark.parametrize("origin", ["http://evil.example", "null", "", f"{ORIGIN}1"])
@pytest.mark.parametrize("method", ["POST", "OPTIONS"])
def test_unlisted_origin_is_rejected(scripted_server, origin, method):
    response = scripted_server.fetch_response(CHAT, {}, {"Origin": origin}, method)
    assert (response.status, response.json["error"]["type"]) == (403, "permission_error")
    assert response.getheader("access-control-allow-origin") is None


def test_listed_origin_gets_cors_headers_on_preflight_and_errors(scripted_server):
    browser_headers = {"Origin": ORIGIN, "Authorization": ""}
    preflight_headers = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, x-any",
    }
    preflight = scripted_server.fetch_response(
        CHAT, None, browser_headers | preflight_headers, "OPTIONS"
    )
    assert preflight.status == 200
    assert preflight.getheader("access-control-allow-headers") == "authorization, x-any"
    rejected = scripted_server.fetch_response(CHAT, {}, browser_headers)
    assert (rejected.status, rejected.getheader("access-control-allow-origin")) == (401, ORIGIN)


@pytest.mark.parametrize(
    "authorization", ["", "Bearer", "Bearer é", f"Bearer {API_KEY}s", f"Basic {API_KEY}"]
)
def test_every_route_except_health_requires_the_api_key(scripted_server, authorization):
    headers = {"Authorization": authorization}
    for request in [("/v1/models", None), (CHAT, {}), ("/tokenize", {}), ("/detokenize", {})]:
        assert (
            scripted_server.fetch_response(*request, headers).json["error"]["code"]
            == "invalid_api_key"
        )
    assert scripted_server.fetch_response("/health", None, headers).status == 200


def test_non_loopback_server_allows_its_hostname_and_ip_addresses():
    policy = AccessPolicy("0.0.0.0", no_auth=True, allow_origins=["HTTPS://App.example:443/"])
    assert policy.is_host_allowed(f"{socket.gethostname()}:8080") and policy.is_host_allowed(
        "192.0.2.1"
    )
    assert not policy.is_host_allowed("evil.example")
    assert policy.is_origin_allowed("https://app.example")


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", "::"], "--no-auth"),
        (["--api-key", " "], "empty"),
        (["--api-key", "a", "--no-auth"], "contradicts"),
        (["--allow-origin", "localhost:3000"], "--allow-origin"),
        (["--allow-host", "http://a/"], "--allow-host"),
        (["--port", "65536"], "port"),
        (["--served-model-name", ""], "--served-model-name"),
    ],
)
def test_invalid_flags_are_rejected_before_loading_the_model(
    arguments, expected_message, capsys, monkeypatch
):
    monkeypatch.delenv("LLMRUN_API_KEY", raising=False)
    assert expected_message in get_startup_error(capsys, *arguments)


def test_port_in_use_is_reported(scripted_server, capsys):
    port = str(scripted_server.server.port)
    assert f"port {port}: Address already in use" in get_startup_error(capsys, "--port", port)
