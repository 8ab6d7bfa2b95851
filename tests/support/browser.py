"""Opens the HTML pages in Chromium, with no access to the network."""

import shutil
from contextlib import ExitStack, contextmanager

from playwright.sync_api import sync_playwright
from workspace import require_program

# The headless shell comes first, because it opens a page much faster than the full browser.
PROGRAMS = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# A page must show this as text. If it is not escaped, it adds elements that `open_narrow_page` detects.
UNSAFE_HTML = '</script><img src=x onerror="document.title=1"><b id=injected>'


class SharedChromium:
    """One Chromium for consecutive tests, because starting it takes longer than most of them do.

    While it is open, Playwright's event loop counts as running on this thread, and `asyncio.run` fails.
    """

    def __init__(self):
        self._stack = ExitStack()
        self._browser = None

    def open(self):
        if self._browser is None:
            path = next(filter(None, map(shutil.which, PROGRAMS)), None)
            require_program(path, "Chromium")
            playwright = self._stack.enter_context(sync_playwright())
            self._browser = self._stack.enter_context(playwright.chromium.launch(executable_path=path, args=FLAGS))
        return self._browser

    def close(self):
        self._browser = None
        self._stack.close()


CHROMIUM = SharedChromium()


@contextmanager
def open_narrow_page():
    """Yield a browser page as narrow as a small phone, with its own empty storage.

    Afterwards, assert that it requested only local files, logged no errors, ran no injected markup and fits its width.
    """
    with CHROMIUM.open().new_context(viewport={"width": 320, "height": 740}) as context:
        problems = []

        def check_request(request):
            if not request.url.startswith(("file:", "blob:")):
                problems.append(request.url)

        page = context.new_page()
        page.on("request", check_request)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        yield page
        assert problems == []
        assert page.locator("img, #injected").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def visit(page, path):
    """Open an HTML file, and wait until its script has loaded the rows."""
    page.goto(path.as_uri())
    page.wait_for_selector("body.ready")


def visible_row_ids(page):
    return page.locator(".row h3").all_inner_texts()
