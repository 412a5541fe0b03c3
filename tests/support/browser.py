"""Headless Chromium, for the tests of the HTML report."""

import os
import shutil
from contextlib import contextmanager

import pytest

_OFFLINE = (
    "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
    "--disable-background-networking", "--disable-component-update", "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)  # fmt: skip


@contextmanager
def chromium(profile):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not (browser and shutil.which("chromedriver")):
        pytest.skip("It needs Chromium and chromedriver on PATH.")
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = browser
    # Chromium does not start as root with its sandbox.
    for flag in (*_OFFLINE, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_page_load_timeout(60)
        yield driver


def show(driver, path, scheme="light", width=1200):
    feature = {"name": "prefers-color-scheme", "value": scheme}
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": [feature]})
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    driver.get(path.absolute().as_uri())
