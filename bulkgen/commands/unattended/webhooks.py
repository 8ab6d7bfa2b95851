"""Posts a JSON object to a webhook.

This shares nothing with the providers' client, so no key or header of theirs can reach a webhook. The URL is a secret,
and the texts of exceptions and responses may quote it, so a failure is described by its kind alone.
"""

import socket
import ssl
import time
from base64 import b64encode
from functools import partial
from http.client import HTTPException
from urllib import request
from urllib.error import URLError
from urllib.parse import quote, unquote, urlsplit

from bulkgen.cancellation import CancelCheck, run_in_background
from bulkgen.errors import JobError, RunError
from bulkgen.providers.endpoints import find_proxy
from bulkgen.records import Json
from bulkgen.text import encode_json

# The three tries and the pauses before them take at most 27 s.
PAUSES_S = (0, 1, 2)
TIMEOUT_S = 8.0
URL_PUNCTUATION = "%/:?@!$&'()*+,;=[]"
CAUSE_BY_ERROR: dict[type[Exception], str] = {
    TimeoutError: "the server did not answer in time",
    socket.gaierror: "the server's name was not found",
    ssl.SSLCertVerificationError: "the server's certificate is not trusted",
    ConnectionRefusedError: "the connection was refused",
}


def post_to_webhook(url: str, notice: Json, check_cancelled: CancelCheck) -> str | None:
    """Deliver a notice, and return None, or else a clause that says why the last try failed."""
    post = partial(_post, url, encode_json(adapt_notice(url, notice)))
    problem = None
    for pause_s in PAUSES_S:
        time.sleep(pause_s)
        try:
            # A socket's timeout covers neither the lookup of a name nor a response that comes a byte at a time.
            status = run_in_background(post, partial(_check_time, time.monotonic() + TIMEOUT_S, check_cancelled))
        except RunError:
            return "it was cancelled by a second interrupt"
        except JobError:
            return "the proxy variable does not name an HTTP proxy"
        except (OSError, HTTPException, ValueError) as error:
            cause = error.reason if isinstance(error, URLError) else error
            causes = (text for kind, text in CAUSE_BY_ERROR.items() if isinstance(cause, kind))
            problem = next(causes, "the connection failed")
        else:
            if 200 <= status < 300:
                return None
            problem = f"the server returned status {status}"
            if 300 <= status < 400:
                problem += ", and redirects are not followed"
    return problem


def adapt_notice(url: str, notice: Json) -> Json:
    """Return the notice in a form that the service at this URL accepts."""
    host = urlsplit(url).hostname or ""
    if host == "chat.googleapis.com":
        return {"text": notice["text"]}  # Google Chat refuses an object with any field that it does not know.
    if f".{host}".endswith((".discord.com", ".discordapp.com")):
        return notice | {"content": notice["text"]}
    if host.endswith((".logic.azure.com", ".api.powerplatform.com")):
        # The workflows of Microsoft Teams post only cards.
        block = {"type": "TextBlock", "text": notice["text"], "wrap": True}
        card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
        return notice | {"type": "message", "attachments": [attachment]}
    return notice


def _post(url: str, body: bytes) -> int:
    """Send one request, and return the status of its response."""
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": "bulkgen"}
    if parts.username is not None:
        login = unquote(f"{parts.username}:{parts.password or ''}")
        headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
    address = parts._replace(
        netloc=parts.netloc.rpartition("@")[2].encode("idna").decode(),
        path=quote(parts.path, URL_PUNCTUATION),
        query=quote(parts.query, URL_PUNCTUATION),
    ).geturl()
    proxy = find_proxy(address)
    # Unlike the default opener, this one follows no redirects.
    opener = request.OpenerDirector()
    opener.add_handler(request.ProxyHandler({parts.scheme: proxy} if proxy else {}))
    opener.add_handler(request.HTTPHandler())
    opener.add_handler(request.HTTPSHandler())
    with opener.open(request.Request(address, body, headers), timeout=TIMEOUT_S) as response:
        return int(response.status)


def _check_time(deadline: float, check_cancelled: CancelCheck) -> None:
    check_cancelled()
    if time.monotonic() > deadline:
        raise TimeoutError
