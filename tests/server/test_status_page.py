"""The status page in a real browser. With `SCREENSHOTS` set to a folder, it saves what it shows there."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.support.faults import Hook, hit, pid_of
from tests.support.processes import Server, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (shutil.which("chromium") and shutil.which("chromedriver")), reason="needs Chromium"),
]

KEY, MARKUP = "sk-clé", "<img src=x onerror=alert(1)><b>bold</b>"
QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
CHART_WIDTH = "return document.querySelector('#queue-chart').getBBox().width"
PHONE = {"width": 380, "height": 1400, "deviceScaleFactor": 1, "mobile": True}


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in "headless", "no-first-run", "window-size=1150,1150", *(f"disable-{each}" for each in QUIET):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    hook = Hook(tmp_path_factory.mktemp("hook"))
    flags = f"--served-model-name={MARKUP}", "--kv-cache-tokens=4K", "--max-model-len=512"
    with Server(tiny, *flags, "--generation-config=vllm", env=hook.env | {"RELIGHT_API_KEY": KEY}) as server:
        server.hook = hook
        server.http.headers = {"authorization": f"Bearer {KEY}".encode()}
        yield server


class Page:
    def __init__(self, browser):
        self.browser = browser

    def __getitem__(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Read all at once, since the page replaces its rows."""
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_for(self, selector, text):
        wait_until(lambda: text in "".join(self.texts(selector)))

    def enter(self, selector, text):
        wait_until(self[selector].is_displayed)
        self[selector].send_keys(text, Keys.ENTER)

    def save(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.browser.save_screenshot(Path(folder, f"{name}.png"))


@pytest.fixture
def page(browser, server):
    """The page, before it has a key. No script may fail, and nothing may break its content security policy."""
    browser.get(server.url)
    yield Page(browser)
    server.hook.disarm()
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def test_it_shows_nothing_without_the_key_and_keeps_the_key_nowhere(page, browser, server):
    page.wait_for("#state", "locked")
    page.enter("#key", "wrong")
    page.wait_for("#problem", "refused that key")
    page.save("locked")
    assert (page["#main"].is_displayed(), page.texts("#model, #processes")) == (False, ["", ""])
    page.enter("#key", KEY)
    page.wait_for("#state", "serving")
    assert page["#model"].text.startswith(f"{MARKUP} · 512 tokens")
    assert (browser.current_url, browser.get_cookies()) == (f"{server.url}/", [])
    assert browser.execute_script("return localStorage.length + sessionStorage.length") == 0
    browser.refresh()
    page.wait_for("#state", "locked")


def test_it_follows_the_load_and_a_recovery(page, browser, server):
    page.enter("#key", KEY)
    page.wait_for("#recovery-note", "No engine has been lost")
    standby = pid_of(server, "standby")
    server.hook.arm("time.sleep(0.03)")
    with ThreadPoolExecutor() as pool:
        load = pool.submit(server.complete, n=3, max_tokens=400, ignore_eos=True)
        page.wait_for("#running", "3")
        wait_until(lambda: page["#output-rate"].text not in ("–", "0"))  # noqa: RUF001
        name, _, held, _ = page.texts("#groups td")
        assert (name, held != "0") == ("full attention", True)
        hit(server, "engine")
        page.wait_for("#recoveries", "SIGKILL")
        page.wait_for("#recovery-note", "Engines lost: 1.")
        assert any(row.startswith("engine") and str(standby) in row for row in page.texts("#processes tr"))
        assert len(page.texts("#throughput-chart .recovery")) == 1
        page.save("recovered")
        load.result()
    page.wait_for("#running", "0")
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", PHONE)
    wait_until(lambda: browser.execute_script(CHART_WIDTH) < PHONE["width"])
    page.save("phone")
    assert browser.execute_script("return document.documentElement.scrollWidth") <= PHONE["width"]
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def test_a_chat_shows_text_as_text_and_can_be_stopped(page, server):
    page.enter("#key", KEY)
    server.hook.arm("time.sleep(0.2)")
    page.enter("#prompt", MARKUP)
    wait_until(lambda: any(page.texts(".assistant")))
    page["#stop"].click()
    page.wait_for("#messages .note", "Stopped.")
    wait_until(server.idle, 10)
    assert (page.texts(".user"), page.texts("#messages p *, #model *")) == ([MARKUP], [])

    page.enter("#prompt", "a b " * 300)
    page.wait_for("#messages .bad", "512")
    page.save("chat")
    page["#clear"].click()
    assert page.texts("#messages p") == []


def test_it_says_when_the_server_has_gone(page, server):
    page.enter("#key", KEY)
    page.wait_for("#state", "serving")
    server.process.terminate()
    page.wait_for("#state", "unreachable")
