"""Tests that an AWS profile is read as the AWS tools read it. `test_aws_profile.py` runs these without a network."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import ray_sandbox

from bulkgen import BulkgenError, JobError
from bulkgen.io.aws import load_store_options
from bulkgen.io.s3 import S3Storage

URL = "s3://plants/feed.csv"
KEYS = "aws_access_key_id = profile-id\naws_secret_access_key = dummy\n"
# This prints credentials that are about to expire, with a token that differs each time.
CREDENTIAL_PROCESS = """
import datetime, json, pathlib, uuid
assert not pathlib.Path(__file__).with_name("logged-out").exists()
expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=2)
keys = {"AccessKeyId": "id", "SecretAccessKey": "dummy", "SessionToken": uuid.uuid4().hex}
print(json.dumps({"Version": 1, "Expiration": expiry.isoformat(), **keys}))
"""


@pytest.fixture(autouse=True)
def require_isolation():
    assert ray_sandbox.is_isolated(), "These tests must be started through isolate_command()."


@pytest.fixture
def store():
    """Run a server that has every object, and that records the path and the headers of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append((self.path, self.headers))
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def configure(ws, store, monkeypatch):
    """Write the config file and set AWS variables. STORE in either stands for the address of the server."""

    def write(text, **variables):
        monkeypatch.setenv("AWS_CONFIG_FILE", str(ws.write("config", text.replace("STORE", store.url))))
        for name, value in variables.items():
            monkeypatch.setenv(f"AWS_{name}", value.replace("STORE", store.url))

    return write


def download(storage):
    with storage.fetch() as path:
        assert path.read_bytes() == b"ok"


SERVICES = "endpoint_url = STORE/general\nservices = local\n[services local]\ns3 =\n  endpoint_url = STORE/service\n"


@pytest.mark.parametrize(
    "text, variables, prefix",
    [
        (f"[default]\n{KEYS}endpoint_url = STORE\n", {}, ""),
        (f"[profile shop]\n{KEYS}endpoint_url = STORE/shop/\n", {"PROFILE": "shop"}, "/shop"),
        ("[default]\nendpoint_url = STORE\n", {"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "dummy"}, ""),
        (f"[default]\n{KEYS}{SERVICES}", {}, "/service"),
        (f"[default]\n{KEYS}{SERVICES}", {"ENDPOINT_URL": "STORE/a"}, "/a"),
        (f"[default]\n{KEYS}{SERVICES}", {"ENDPOINT_URL": "STORE/a", "ENDPOINT_URL_S3": "STORE/b"}, "/b"),
        (f"[default]\n{KEYS}{SERVICES}", {"ENDPOINT": "STORE/c"}, "/c"),
    ],
)
def test_the_endpoint_comes_from_the_environment_or_else_the_profile(store, configure, text, variables, prefix):
    configure(text, **variables)
    download(S3Storage(URL))
    assert [path for path, _ in store.requests] == [f"{prefix}/plants/feed.csv"]


@pytest.mark.parametrize("variables", [{}, {"ENDPOINT_URL": "STORE"}, {"ENDPOINT_URL_S3": "STORE"}])
def test_configured_endpoints_can_be_turned_off(store, configure, variables):
    configure(f"[default]\n{KEYS}endpoint_url = STORE\nignore_configured_endpoint_urls = true\n", **variables)
    assert store.url not in str(S3Storage(URL)._store.config)


def test_a_profile_can_put_the_bucket_in_the_host_name(configure):
    configure(f"[default]\n{KEYS}endpoint_url = https://store.test\ns3 =\n  addressing_style = virtual\n")
    keywords = load_store_options(URL, "plants").keywords
    assert (keywords["endpoint"], keywords["virtual_hosted_style_request"]) == ("https://plants.store.test", True)


@pytest.mark.parametrize(
    "variables, key, region",
    [
        ({}, "profile-id", "eu-north-1"),
        ({"ACCESS_KEY_ID": "id", "SECRET_ACCESS_KEY": "dummy"}, "id", "eu-north-1"),
        ({"REGION": "ap-south-1"}, "profile-id", "ap-south-1"),
        ({"DEFAULT_REGION": "ap-south-1"}, "profile-id", "ap-south-1"),
    ],
)
def test_the_keys_and_the_region_are_chosen_separately(store, configure, variables, key, region):
    configure(f"[default]\n{KEYS}region = eu-north-1\nendpoint_url = STORE\n", **variables)
    download(S3Storage(URL))
    authorization = store.requests[0][1]["Authorization"]
    assert f"Credential={key}/" in authorization
    assert f"/{region}/s3/" in authorization


def test_credentials_are_renewed_and_a_failure_to_renew_is_explained(ws, store, configure):
    script = ws.write("login.py", CREDENTIAL_PROCESS)
    configure(f"[default]\nendpoint_url = STORE\ncredential_process = {sys.executable} {script}\n")
    storage = S3Storage(URL)
    download(storage)
    download(storage)
    assert len({headers["x-amz-security-token"] for _, headers in store.requests}) == 2
    ws.write("logged-out", "")
    with pytest.raises(BulkgenError, match="plants"):
        download(storage)


@pytest.mark.parametrize(
    "settings, cause",
    [
        ("endpoint_url = store.test:9000", "store.test:9000"),
        ("endpoint_url = http://a b", "http://a b"),
        ("services = absent", "absent"),
        ("region = eu west", "eu west"),
        ("aws_session_token = a b", "stray character"),
        ("ca_bundle = absent.pem", "absent.pem"),
        ("not a setting", "config"),
    ],
)
def test_a_broken_profile_is_refused_with_its_cause(configure, settings, cause):
    configure(f"[default]\n{KEYS}{settings}\n")
    with pytest.raises(JobError, match=cause):
        S3Storage(URL)


def test_a_profile_is_not_ignored_when_boto3_is_missing(configure, monkeypatch):
    configure("[default]\nendpoint_url = STORE\n", ACCESS_KEY_ID="id", SECRET_ACCESS_KEY="dummy")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(JobError, match="s3 extra"):
        S3Storage(URL)
