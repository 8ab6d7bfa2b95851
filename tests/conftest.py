import os
import uuid

import pytest
from batches import MockBatchProvider
from browser import open_narrow_page
from buckets import Bucket, run_moto, try_request
from hypothesis import HealthCheck, settings
from provider import API_KEY, MockAnswer, MockProvider
from webhook import MockWebhook
from workspace import Workspace

# Seeded and quick by default. `--hypothesis-profile fuzz` searches afresh, and for longer.
unhurried = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=150, **unhurried)
settings.register_profile("fuzz", derandomize=False, max_examples=20_000, **unhurried)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No real key, credential or proxy can reach a test."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY")) or name.startswith("AWS_"):
            monkeypatch.delenv(name)
    for provider in ("SYNTIC", "SYNAPS", "OPENAI", "AZURE_OPENAI", "ANTHROPIC", "OPENROUTER"):
        monkeypatch.setenv(f"{provider}_API_KEY", API_KEY)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, f"{os.devnull}/absent")


@pytest.fixture
def provider():
    server = MockProvider()
    yield server
    server.stop()


@pytest.fixture
def ws(tmp_path, provider):
    workspace = Workspace(tmp_path, provider)
    yield workspace
    workspace.close()


@pytest.fixture
def webhook(monkeypatch):
    monkeypatch.setattr("bulkgen.commands.webhooks.PAUSES_S", (0, 0, 0))
    server = MockWebhook()
    yield server
    server.stop()


@pytest.fixture
def page():
    with open_narrow_page() as opened:
        yield opened


@pytest.fixture
def numbered(provider):
    """Each answer says which take it is."""
    provider.script = lambda request: MockAnswer(f"{request.prompt} #{request.occurrence}")


@pytest.fixture(params=["with its journal", "from the output alone"])
def maybe_lose_journal(request, ws):
    return ws.lose_journal if request.param == "from the output alone" else lambda: None


@pytest.fixture(params=["openai", "anthropic"])
def batches(request, ws, monkeypatch):
    """A provider of each batch protocol, which the workspace's jobs then go to."""
    monkeypatch.setattr("bulkgen.send.batch.finder.LISTING_LAG_S", 0.01)
    monkeypatch.setattr("bulkgen.send.batch.client.LAG_RETRY_S", 0.001)
    monkeypatch.setattr("bulkgen.send.batch.client.backoff_s", lambda failures: 0.01)
    ws.provider = MockBatchProvider(request.param)
    yield ws.provider
    ws.provider.stop()


@pytest.fixture(scope="session")
def endpoint():
    with run_moto() as url:
        yield url


@pytest.fixture
def bucket(endpoint, monkeypatch, only_loopback):
    settings = {"ENDPOINT_URL": endpoint, "REGION": "us-east-1", "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    # If bulkgen wrongly looks for instance credentials, it must ask the mock and not a real metadata service.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", endpoint)
    monkeypatch.setattr("bulkgen.io.lease.MISSING_LEASE_WAIT_S", 0)
    name = uuid.uuid4().hex
    assert try_request("PUT", f"{endpoint}/{name}")
    return Bucket(name)
