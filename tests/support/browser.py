"""Chromium, kept off the network."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from workspace import needs

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
OFFLINE += ["--disable-sync", "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"]
MARKUP = '</script><img src=x onerror="document.title=1"><b id=injected>'


@contextmanager
def narrow_page():
    """It may ask for nothing but its own file, and must have nothing to complain of."""
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    needs(chromium, "Chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        page, problems = browser.new_page(viewport={"width": 320, "height": 740}), []
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        yield page
        assert problems == [] and page.locator("img, #injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def visit(page, path):
    page.goto(path.as_uri())
    page.wait_for_selector("body.ready")


def ids_on(page):
    return page.locator(".row h3").all_inner_texts()
