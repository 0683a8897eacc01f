"""The published site in Chromium, built in a new folder as `make book` builds it."""

import os
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--disable-background-networking", "--disable-component-update", "--disable-quic"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the site's tests need chromium on the path")


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def html(tmp_path_factory):
    root = tmp_path_factory.mktemp("book")
    no_mnist = os.environ | {"CLLIB_DATA": str(root / "nothing")}
    for command in ("init .", "run --profile paper", "book"):
        cllib = [Path(sys.executable).with_name("cllib"), *command.split()]
        subprocess.run(cllib, cwd=root, env=no_mnist, check=True)
    return root / "_build" / "html"


@pytest.fixture(scope="module")
def address(html):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=html)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture(params=[1300, 390], ids=["desktop", "phone"])
def page(request, browser, address):
    page, faults = browser.new_page(viewport={"width": request.param, "height": 850}), []
    page.set_default_timeout(60_000)
    page.route(
        lambda url: not url.startswith(address), lambda r: faults.append(r.request.url) or r.abort()
    )
    page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    yield page
    page.close()
    assert not faults


def test_every_page(page, html, address):
    for path in [*html.glob("book/*.html"), *html.glob("notebooks/*.html")]:
        page.goto(f"{address}/{path.relative_to(html).as_posix()}")
        maths = page.locator(".math").count()
        expect(page.locator(".math > mjx-container")).to_have_count(maths, timeout=60_000)
        assert not page.locator("mjx-merror").count(), path
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        images = page.eval_on_selector_all(
            "article img", "all => all.map(i => [i.naturalWidth, i.alt])"
        )
        assert all(width and " " in alt for width, alt in images), path
        for link in map(
            urlparse, page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)")
        ):
            if link.hostname == "127.0.0.1":
                assert (html / unquote(link.path[1:])).is_file(), (path, link)


def test_menu_and_search(page, address):
    page.goto(f"{address}/book/index.html")
    if page.viewport_size["width"] < 960:
        page.locator("button.primary-toggle:visible").click()
    page.locator(".bd-sidebar-primary a:visible", has_text="Glossary").click()
    expect(page.locator("article h1")).to_contain_text("Glossary")
    page.goto(f"{address}/search.html?q=bioclock")
    expect(page.locator("#search-results li").first).to_be_visible(timeout=60_000)


@pytest.mark.parametrize("name", ["sequential_tasks", "cascade_bayes_proof", "permuted_mnist"])
def test_sliders_change_their_figures(page, address, name):
    page.goto(f"{address}/notebooks/{name}.html")
    rails = page.locator(".slider-rail-touch-rect")
    expect(rails.first).to_be_visible(timeout=60_000)
    shown = "JSON.stringify(document.querySelector('.js-plotly-plot').data)"
    for rail in rails.all():
        before = page.evaluate(shown)
        rail.click(force=True)
        page.wait_for_function(f"before => {shown} != before", arg=before)
