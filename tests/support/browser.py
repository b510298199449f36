"""Drives the web page with Playwright."""

import re
import shutil
from contextlib import contextmanager

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

TIMEOUT_MS = 60_000
DESKTOP_VIEWPORT = {"width": 1200, "height": 700}
PHONE_VIEWPORT = {"width": 390, "height": 760}
_CSP_MESSAGE = re.compile("Content.Security")
_CLEAR_STORAGE_SCRIPT = """async () => {
    localStorage.clear();
    sessionStorage.clear();
    await new Promise((resolve) => (indexedDB.deleteDatabase("puna").onsuccess = resolve));
}"""
# Playwright's profile already disables updates and telemetry.
_FIREFOX_PREFERENCES = {
    "layout.css.prefers-color-scheme.content-override": 0,  # dark, since a context cannot set Firefox's color scheme
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
    "browser.newtab.preload": False,
    "browser.newtabpage.enabled": False,
}


def launch_chromium(driver):
    """Start the browser, and return its tab. The tests share it, since a new window costs seconds of CPU time."""
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs Chromium on the PATH")
    browser = driver.chromium.launch(
        executable_path=executable, args=["--disable-gpu", "--disable-software-rasterizer"]
    )
    return browser.new_context(color_scheme="dark").new_page()


def launch_firefox(driver, peers_directory):
    """Playwright drives an unpatched Firefox through WebDriver BiDi, for which Debian's ESR release is too old."""
    executable = peers_directory / "firefox/bin/firefox"
    if not executable.exists():
        pytest.skip("needs Firefox in PUNA_TEST_PEERS: run scripts/install-peers")
    options = {"channel": "moz-firefox", "executable_path": executable, "firefox_user_prefs": _FIREFOX_PREFERENCES}
    return driver.firefox.launch(**options).new_context().new_page()


@contextmanager
def open_page(page, server, viewport=DESKTOP_VIEWPORT):
    """Load /ui with empty storage. Fail if it throws, opens a native dialog, or violates the CSP.

    The CSP blocks every request to another origin, so such a request is a violation.
    """
    expect.set_options(timeout=TIMEOUT_MS)
    page.context.set_default_timeout(TIMEOUT_MS)
    page.set_viewport_size(viewport)
    page.goto(server.url)
    page.evaluate(_CLEAR_STORAGE_SCRIPT)
    violations = []
    listeners = {
        "pageerror": lambda error: violations.append(error),
        "dialog": lambda dialog: (violations.append(dialog.message), dialog.dismiss()),
        "console": lambda message: _CSP_MESSAGE.search(message.text) and violations.append(message.text),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(f"{server.url}/ui")
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.goto("about:blank")
    assert violations == []


def reload_page(page):
    """Reload once the pending IndexedDB writes have committed: a read transaction is ordered after them."""
    page.evaluate("async () => void await (await import('./ui/database.js')).readChats()")
    page.reload()


def click_button(parent, name):
    parent.get_by_role("button", name=name, exact=True).click()


def wait_for_replies(page, count):
    """Wait until `count` replies are shown and all have finished. Return the last."""
    expect(page.locator("article.assistant footer")).to_have_count(count)
    return page.locator("article.assistant").last


def select_model(page, model, selector="#model"):
    page.select_option(selector, model if ":" in model else f"{model}:latest")


def send_message(page, model, text="Hi"):
    select_model(page, model)
    page.fill("#message", text)
    page.press("#message", "Enter")
    expect(page.locator("#message")).to_have_value("")
    return page.locator("article.assistant").last


def pull_model(page, name):
    """Start a pull over plain HTTP, and return its card."""
    page.check("#pull-insecure")
    page.fill("#pull-name", name)
    page.press("#pull-name", "Enter")
    return page.locator("#pulls .card", has=page.get_by_text(name, exact=True))
