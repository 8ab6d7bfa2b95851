"""An API key is sent to its provider only, and never appears in what bulkgen stores or prints."""

import os
import shutil
import socketserver
import ssl
import subprocess
import threading

import pytest
from provider import API_KEY, MockError
from workspace import prompt_rows, require_program

from bulkgen.config.secrets import Secrets, find_url_secrets
from bulkgen.providers.endpoints import endpoint_configs, find_proxy
from bulkgen.providers.reply import Reply
from bulkgen.providers.secrets import Redactor


@pytest.fixture
def proxy():
    """Run a proxy that records each request and rejects it."""

    class RejectingHandler(socketserver.StreamRequestHandler):
        def handle(self):
            server.requests.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), RejectingHandler) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["openai", "azure"])
def test_a_proxy_is_not_shown_the_key(ws, provider, proxy, monkeypatch, name):
    monkeypatch.setenv("HTTPS_PROXY", f"me:word@127.0.0.1:{proxy.server_address[1]}")
    ws.job(prompt_rows(1), provider=name, base_url=provider.url.replace("http", "https"))
    summary = ws.run()
    assert "proxy" in summary.stop_message
    assert "407" in summary.stop_message
    assert summary.prompt_tokens == 0
    assert proxy.requests[0].startswith("CONNECT")
    assert "Proxy-Authorization" in proxy.requests[0]
    assert API_KEY not in "".join(proxy.requests)


@pytest.mark.parametrize(
    "variables, address, expected",
    [
        ({"https_proxy": "p:1"}, "https://a.test/v1", "http://p:1"),
        ({"ALL_PROXY": "http://p:1"}, "https://a.test/v1", "http://p:1"),
        ({"HTTP_PROXY": "http://p:1"}, "https://a.test/v1", None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "b.test, a.test:8000"}, "http://a.test:8000/v1", None),
        ({"ALL_PROXY": "p:1", "no_proxy": "*.a.test"}, "http://gpu.a.test/v1", None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "127.0.0.0/8"}, "http://127.0.0.2/v1", None),
        ({"ALL_PROXY": "p:1", "NO_PROXY": "::1"}, "http://[::1]:80/v1", None),
    ],
)
def test_the_standard_variables_select_the_proxy(monkeypatch, variables, address, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_proxy(address) == expected


def test_a_socks_proxy_is_refused_without_printing_its_password(ws, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://me:hidden@127.0.0.1:9")
    ws.job(prompt_rows(1))
    message = ws.refusal()
    assert "ALL_PROXY" in message
    assert "hidden" not in message


@pytest.mark.parametrize(
    "key, is_redacted", [("anything", False), ("not-needed", False), ("12345678", False), (API_KEY, True)]
)
def test_a_placeholder_key_is_redacted_from_errors_but_not_from_answers(key, is_redacted):
    redactor = Redactor(Secrets((key,)))
    assert (key not in redactor.redact_reply(Reply(text=f"It takes {key}.")).text) == is_redacted
    assert redactor.redact_error(f"Bad key {key}".encode()) == b"Bad key [key]"


@pytest.mark.parametrize(
    "suffix, secret",
    [
        ("?key=open-sesame", "open-sesame"),
        ("?api-version=2025-01-01&sig=Zm9v%2FYmFy%2B9", "Zm9v/YmFy+9"),
        ("?t=Zm9v%2FYmFy%2B9", "Zm9v%2FYmFy%2B9"),
        ("/3f2a9c1e-77b0-4d15-9e42-0c8d5b6a1f33", "3f2a9c1e-77b0-4d15-9e42-0c8d5b6a1f33"),
        ("/tok_4821xyz/openai", "tok_4821xyz"),
    ],
)
@pytest.mark.parametrize("status", [400, 401, 307])
def test_a_secret_in_the_address_is_not_stored_when_the_server_echoes_it(ws, provider, suffix, secret, status):
    provider.script = lambda request: MockError(status, None, f"Not {secret}.", {"Location": f"/{secret}"})
    ws.job(prompt_rows(1), base_url=provider.url + suffix)
    summary = ws.run()
    reported = f"{summary} {ws.rows()} {ws.ledger()} {ws.open_job().show('q0')} {ws.warnings}"
    assert "[key]" in reported
    assert secret not in reported
    assert {path.name for path in ws.folder.iterdir() if secret.encode() in path.read_bytes()} <= {"job.toml"}


def test_the_names_in_an_address_stay_in_errors_and_answers():
    url = "https://a.test/openai/deployments/gpt-4o-mini-2024/team-42-shop?api-version=2025-01-01&region=westeurope"
    redactor = Redactor(find_url_secrets(url))
    assert redactor.redact_error(b"gpt-4o-mini-2024 2025-01-01") == b"gpt-4o-mini-2024 2025-01-01"
    assert redactor.redact_reply(Reply(text=url)).text == url
    assert redactor.redact_document(b"team-42-shop/batches/1") == b"team-42-shop/batches/1"


def test_the_error_for_an_untrusted_certificate_says_how_to_trust_it(ws, provider):
    require_program(shutil.which("openssl"), "openssl")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=ws.folder, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ws.folder / "cert.pem", ws.folder / "key.pem")
    provider.socket = context.wrap_socket(provider.socket, server_side=True)
    ws.job(prompt_rows(1), base_url=provider.url.replace("http", "https"))
    assert "SSL_CERT_FILE" in ws.cli("run", "job.toml", code=4).stderr
    ws.cli("run", "job.toml", env=os.environ | {"SSL_CERT_FILE": "cert.pem"})


@pytest.mark.parametrize(
    "file_settings",
    [
        {"provider": "syntic"},
        {"provider": None},
        {"provider": None, "base_url": None, "endpoints": [{"provider": "syntic"}]},
    ],
)
def test_a_provider_flag_drops_the_address_and_key_that_the_file_set_for_another_provider(ws, file_settings):
    ws.job(
        prompt_rows(1), api_key_env="SHOP_KEY", api="messages", stream=True, headers={"X-Team": "a"}, **file_settings
    )
    (endpoint,) = endpoint_configs(ws.load(provider="openai"))
    profile = endpoint.profile
    assert (profile.base_url, profile.key_env) == ("https://api.openai.com/v1", "OPENAI_API_KEY")
    assert (profile.api, profile.streams, endpoint.headers) == ("chat", False, {})


@pytest.mark.parametrize("file_settings", [{"provider": "OpenAI"}, {"provider": None, "base_url": None}])
def test_a_provider_flag_keeps_the_key_unless_the_file_set_it_for_another_provider(ws, file_settings):
    ws.job(prompt_rows(1), api_key_env="SHOP_KEY", **file_settings)
    assert endpoint_configs(ws.load(provider="openai"))[0].profile.key_env == "SHOP_KEY"


def test_a_provider_with_no_address_does_not_inherit_the_address_in_the_file(ws):
    ws.job(prompt_rows(1))
    assert "Set base_url" in ws.refusal(provider="azure")
