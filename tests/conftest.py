import compileall
import gc
import os
import uuid

import pytest
from batches import MockBatchProvider
from browser import CHROMIUM, open_narrow_page
from buckets import Bucket, run_moto, try_request
from combinations import sample_combinations
from hypothesis import HealthCheck, settings
from provider import API_KEY, MockAnswer, MockProvider
from webhook import MockWebhook
from workspace import FORK_SERVER, ROOT, Workspace

# Seeded and quick by default. `--hypothesis-profile fuzz` searches afresh, and for longer.
unhurried = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=150, **unhurried)
settings.register_profile("fuzz", derandomize=False, max_examples=20_000, **unhurried)
settings.load_profile("quick")

# These files have tests that keep a worker busy for long, and which must therefore not be the last to start.
SLOW_FILES = (
    "test_ray.py",
    "test_real_model.py",
    "test_aws_profile.py",
    "test_features_together.py",
    "test_promises.py",
)


def pytest_addoption(parser):
    parser.addoption(
        "--combinations",
        choices=["all", "some"],
        default="all",
        help="Whether a test that has several parameters runs with all combinations of their values, or only some.",
    )


def pytest_configure(config):
    # The command sets the same threshold, because frequent garbage collection only costs time.
    gc.set_threshold(100_000, 20, 100)
    if not hasattr(config, "workerinput"):
        # Where PYTHONDONTWRITEBYTECODE is set, every subprocess would otherwise compile the package again.
        compileall.compile_dir(ROOT / "bulkgen", quiet=2)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Start with the slow tests, and give the tests that share Chromium, S3 or the real model to one worker."""
    if config.getoption("combinations") == "some":
        chosen = sample_combinations(items)
        config.hook.pytest_deselected(items=list(set(items).difference(chosen)))
        items[:] = chosen

    def rank(item):
        if item.path.name in SLOW_FILES:
            return SLOW_FILES.index(item.path.name)
        return len(SLOW_FILES) + (0 if uses_browser(item) or uses_bucket(item) else 1)

    items.sort(key=rank)
    for item in items:
        if uses_browser(item):
            item.add_marker(pytest.mark.xdist_group("browser"))
        elif uses_bucket(item):
            item.add_marker(pytest.mark.xdist_group("bucket"))
        elif item.path.name == "test_real_model.py":
            item.add_marker(pytest.mark.xdist_group("model"))


def pytest_collection_finish():
    # The modules and tests live until the end, so garbage collections need not visit them.
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    try:
        return (yield)
    finally:
        if not (nextitem and uses_browser(nextitem)):
            CHROMIUM.close()


def pytest_unconfigure():
    CHROMIUM.close()
    FORK_SERVER.stop()


def uses_browser(item):
    return "page" in item.fixturenames


def uses_bucket(item):
    return "bucket" in item.fixturenames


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
    monkeypatch.setattr("bulkgen.commands.unattended.webhooks.PAUSES_S", (0, 0, 0))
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
    # The mock needs no certificates, and every S3 client would read this whole folder of them.
    monkeypatch.delenv("SSL_CERT_DIR", raising=False)
    monkeypatch.setattr("bulkgen.io.lease.MISSING_LEASE_WAIT_S", 0)
    name = uuid.uuid4().hex
    assert try_request("PUT", f"{endpoint}/{name}")
    return Bucket(name)
