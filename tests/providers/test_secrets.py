"""The key reaches the provider, and nobody and nothing else."""

import os
import shutil
import socketserver
import ssl
import subprocess
import threading

import pytest
from provider import KEY
from workspace import asks, needs

from bulkgen.providers.endpoints import endpoint_configs, proxy_for
from bulkgen.providers.reply import Reply
from bulkgen.providers.secrets import Secrets


@pytest.fixture
def proxy():
    """Notes what it is asked, and lets nothing through."""

    class Refusing(socketserver.StreamRequestHandler):
        def handle(self):
            server.asked.append(b"".join(iter(self.rfile.readline, b"\r\n")).decode())
            self.wfile.write(b"HTTP/1.1 407 No\r\nContent-Length: 0\r\n\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["openai", "azure"])
def test_a_proxy_is_not_shown_the_key(ws, provider, proxy, monkeypatch, name):
    monkeypatch.setenv("HTTPS_PROXY", f"me:word@127.0.0.1:{proxy.server_address[1]}")
    ws.job(asks(1), provider=name, base_url=provider.url.replace("http", "https"))
    summary = ws.run()
    assert "proxy" in summary.stop_message and "407" in summary.stop_message and summary.prompt_tokens == 0
    assert proxy.asked[0].startswith("CONNECT") and "Proxy-Authorization" in proxy.asked[0]
    assert KEY not in "".join(proxy.asked)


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
def test_the_usual_spellings_of_a_proxy(monkeypatch, variables, address, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert proxy_for(address) == expected


def test_a_proxy_of_another_kind_is_refused_without_its_password(ws, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://me:hidden@127.0.0.1:9")
    ws.job(asks(1))
    assert "ALL_PROXY" in (refusal := ws.refusal()) and "hidden" not in refusal


@pytest.mark.parametrize(
    "key, is_blotted", [("anything", False), ("not-needed", False), ("12345678", False), (KEY, True)]
)
def test_a_placeholder_stays_in_answers_and_no_key_in_errors(key, is_blotted):
    secrets = Secrets([key])
    assert (key not in secrets.out_of_reply(Reply(text=f"It takes {key}.")).text) == is_blotted
    assert secrets.out_of_error(f"Bad key {key}".encode()) == b"Bad key [key]"


def test_a_certificate_that_is_not_trusted_names_the_way_out(ws, provider):
    needs(shutil.which("openssl"), "openssl")
    making = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run(
        [*making.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=ws.folder, check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(ws.folder / "cert.pem", ws.folder / "key.pem")
    provider.socket = context.wrap_socket(provider.socket, server_side=True)
    ws.job(asks(1), base_url=provider.url.replace("http", "https"))
    assert "SSL_CERT_FILE" in ws.cli("run", "job.toml", code=4).stderr
    ws.cli("run", "job.toml", env=os.environ | {"SSL_CERT_FILE": "cert.pem"})


@pytest.mark.parametrize(
    "in_file",
    [
        {"provider": "syntic"},
        {"provider": None},
        {"provider": None, "base_url": None, "endpoints": [{"provider": "syntic"}]},
    ],
)
def test_a_provider_flag_drops_the_address_and_key_that_the_file_set_for_another(ws, in_file):
    ws.job(asks(1), api_key_env="SHOP_KEY", api="messages", stream=True, headers={"X-Team": "a"}, **in_file)
    (site,) = endpoint_configs(ws.load(provider="openai"))
    profile = site.profile
    assert (profile.base_url, profile.key_env) == ("https://api.openai.com/v1", "OPENAI_API_KEY")
    assert (profile.api, profile.streams, site.headers) == ("chat", False, {})


@pytest.mark.parametrize("in_file", [{"provider": "OpenAI"}, {"provider": None, "base_url": None}])
def test_a_provider_flag_keeps_a_key_that_the_file_set_for_no_other(ws, in_file):
    ws.job(asks(1), api_key_env="SHOP_KEY", **in_file)
    assert endpoint_configs(ws.load(provider="openai"))[0].profile.key_env == "SHOP_KEY"


def test_a_provider_with_no_address_does_not_borrow_the_files(ws):
    ws.job(asks(1))
    assert "Set base_url" in ws.refusal(provider="azure")
