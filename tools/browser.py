"""Starts the system's Chromium, for the page's tests and its screenshot."""

import shutil

from playwright.sync_api import Browser, Playwright

_OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


def launch(playwright: Playwright) -> Browser:
    if not (path := shutil.which("chromium")):
        raise FileNotFoundError("chromium is not on PATH")
    return playwright.chromium.launch(executable_path=path, args=_OFFLINE)
