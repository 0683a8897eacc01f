"""The published book as a reader meets it: in Chromium, in JupyterLab, and from Colab's first cell.

It is built in a new folder by the commands of `make book`. To save minutes, only two notebooks are
executed, one of them after an edit. The others bring their committed outputs, which nbval checks.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import threading
import time
import venv
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlparse

import nbformat
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from cllib.book import notebooks, pairs
from cllib.book.chapters import CHAPTERS, NOTEBOOKS, load_chapter
from cllib.book.project import Project

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
REPOSITORY = "https://github.com/example/cllib"  # never reached: git is sent to a local copy
CLAIMS = {claim.id: name for name in CHAPTERS for claim in load_chapter(name).claims}
WITH_SLIDERS = "sequential_tasks", "reinforcement_learning", "cascade_bayes_proof", "permuted_mnist"
EDITED, BEFORE, AFTER = "forgetting", "weight -= 0.5 * weight.grad", "weight -= 0.01 * weight.grad"

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--disable-background-networking", "--disable-component-update", "--disable-quic"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="the site's tests need chromium on the path")
expect.set_options(timeout=30_000)


def run(*command, cwd, **variables):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return [output.data["image/png"] for output in outputs if "image/png" in output.get("data", {})]


@pytest.fixture(scope="module")
def origin(tmp_path_factory):
    """A git repository of the working tree, and its commit."""
    folder = tmp_path_factory.mktemp("origin")
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.org"
    run(*git, "init", "--initial-branch=main", cwd=folder)
    run(*git, "-c", "core.compression=0", f"--work-tree={ROOT}", "add", "--all", cwd=folder)
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Everything", cwd=folder)
    return folder, run(*git, "rev-parse", "HEAD", cwd=folder)


@pytest.fixture(scope="module")
def html(tmp_path_factory, origin):
    project = Project(tmp_path_factory.mktemp("book"))
    as_in_the_workflow = {
        "CLLIB_DATA": str(project.root / "no-mnist"),
        "GITHUB_SERVER_URL": "https://github.com",
        "GITHUB_REPOSITORY": "example/cllib",
        "GITHUB_SHA": origin[1],
    }
    cllib = partial(run, BIN / "cllib", cwd=project.root, **as_in_the_workflow)
    cllib("init", ".")
    for name in NOTEBOOKS:
        notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
        code = notebooks.origin(pairs.read(project, name))
        notebook.metadata.cllib = {"profile": "quick", "seconds": 0, "code": code}
        notebook.metadata.language_info = {"name": "python"}
        pairs.write(notebook, notebooks.built(project, name))
    script = project.root / "notebooks" / f"{EDITED}.py"
    script.write_text(script.read_text("utf-8").replace(BEFORE, AFTER), "utf-8")
    cllib("run", EDITED, "sequential_tasks", "--profile", "paper")
    cllib("book")
    return project.root / "_build" / "html"


def download(html, name):
    return html / "_sources" / "notebooks" / f"{name}.ipynb"


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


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


def visit(browser, address, width):
    """A page that may neither throw, miss a file, nor ask for one from elsewhere."""
    page, faults = browser.new_page(viewport={"width": width, "height": 850}), []
    page.set_default_timeout(60_000)
    page.route(
        lambda url: not url.startswith(address), lambda r: faults.append(r.request.url) or r.abort()
    )
    page.on("pageerror", lambda error: faults.append(f"{page.url}: {error}"))
    page.on("response", lambda response: response.status < 400 or faults.append(response.url))
    yield page
    page.close()
    assert not faults


@pytest.fixture(params=[1300, 390], ids=["desktop", "phone"])
def page(request, browser, address):
    yield from visit(browser, address, request.param)


@pytest.fixture
def phone(browser, address):
    yield from visit(browser, address, 390)


# What a reader would have to scroll sideways to see. Printed columns may, if they say so.
CUT_OFF = """() => [...document.querySelectorAll("article *")]
    .filter((e) => e.matches("table, div.math, div.math > mjx-container, pre, .player"))
    .filter((e) => !e.matches("pre.scrolls"))
    .filter((e) => [e, e.parentElement].some((box) => box.scrollWidth > box.clientWidth + 1))
    .map((e) => e.textContent.trim().slice(0, 80))"""


def test_every_page(page, html, address):
    for path in [*html.glob("book/*.html"), *html.glob("notebooks/*.html")]:
        page.goto(f"{address}/{path.relative_to(html).as_posix()}")
        expect(page.locator(".math > mjx-container")).to_have_count(page.locator(".math").count())
        assert not page.locator("mjx-merror").count(), path
        page.eval_on_selector_all("article details", "all => all.forEach(d => d.open = true)")
        page.evaluate("document.fonts.ready.then(fit)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), path
        assert not page.evaluate(CUT_OFF), path
        images = page.eval_on_selector_all(
            "article img", "all => all.map(i => [i.naturalWidth, i.alt])"
        )
        assert all(width and " " in alt for width, alt in images), path
        for link in map(
            urlparse, page.eval_on_selector_all("a[href]", "all => all.map(a => a.href)")
        ):
            if link.hostname == "127.0.0.1":
                assert (html / unquote(link.path[1:])).is_file(), (path, link)


def test_the_menu(page, address):
    page.goto(f"{address}/book/index.html")
    if page.viewport_size["width"] < 960:
        page.locator("button.primary-toggle:visible").click()
    page.locator(".bd-sidebar-primary a:visible", has_text="Bibliography").click()
    expect(page.locator("article a[href*='openreview.net']")).to_be_visible()


@pytest.mark.parametrize("start", ["book/index.html", "book/scorecard.html", "search.html?q=C12"])
def test_the_way_to_a_claim(page, address, start):
    page.goto(f"{address}/{start}")
    page.locator("main :is(li, td) a", has_text=re.compile(r"^C12\b")).first.click()
    verdict = page.locator(".verdict:target")
    expect(verdict.get_by_text("C12: reproduced")).to_be_in_viewport()
    expect(verdict.get_by_role("img")).to_be_in_viewport()
    expect(verdict.locator("tbody tr").first).to_be_in_viewport()


def test_a_claim_shows_a_figure_from_an_earlier_section(phone, address):
    phone.goto(f"{address}/notebooks/reinforcement_learning.html#std-claim-C15")
    image = phone.locator(".verdict:target").get_by_role("img")
    expect(image).to_have_attribute("alt", re.compile("Fig. 4b"))


@pytest.mark.parametrize("name", ["index", "scorecard"])
def test_every_claim_is_linked_to_its_verdict(html, name):
    text = (html / "book" / f"{name}.html").read_text("utf-8")
    for claim, chapter in CLAIMS.items():
        assert f'href="../notebooks/{chapter}.html#std-claim-{claim}"' in text
        chapter_text = (html / "notebooks" / f"{chapter}.html").read_text("utf-8")
        assert re.search(rf'id="std-claim-{claim}">\s*<p><strong>{claim}: ', chapter_text)


def test_the_front_page_and_the_scorecard_say_what_failed(phone, address):
    phone.goto(f"{address}/book/index.html")
    expect(phone.get_by_role("link", name="the cascade is not the cause")).to_be_visible()
    expect(phone.locator(".tiles.reproduced li", has_text="K4.")).to_contain_text("Holds up: no")
    phone.goto(f"{address}/book/scorecard.html")
    expect(phone.locator("tr", has_text="K4.")).to_contain_text(
        re.compile(r"task A after learning B, %: [\d.]+ \[.*\]. The paper’s: .*80. Claimed range")
    )


def test_a_figure_opens_at_full_size(phone, address):
    phone.goto(f"{address}/notebooks/capacity.html")
    phone.locator(".cell_output img").first.click()
    expect(phone).to_have_url(re.compile(r"\.png$"))
    assert phone.evaluate("document.images[0].naturalWidth") > 600


def test_an_example_is_copied_without_prompts_or_output(phone, address):
    phone.context.grant_permissions(["clipboard-read", "clipboard-write"])
    phone.goto(f"{address}/book/api.html")
    phone.locator(".doctest button.copybtn").first.dispatch_event("click")
    copied = phone.evaluate("navigator.clipboard.readText()")
    assert "import" in copied
    exec(copied, {})


def move_by_keyboard(player):
    for slider in player.get_by_role("slider").all():
        expect(slider).to_have_value("0")
        before = player.locator("img").get_attribute("src")
        slider.press("ArrowRight")
        expect(slider).to_have_value("1")
        assert player.locator("img").get_attribute("src") != before


@pytest.mark.parametrize("name", WITH_SLIDERS)
def test_sliders_start_at_the_beginning_and_take_keys(phone, address, name):
    phone.goto(f"{address}/notebooks/{name}.html")
    player = phone.locator(".player").first
    expect(player.get_by_role("slider").first).to_be_visible()
    expect(player.locator("em")).to_be_visible()  # its caption
    move_by_keyboard(player)


def test_the_film_plays_and_pauses(phone, address):
    phone.goto(f"{address}/notebooks/reinforcement_learning.html")
    slider = phone.get_by_role("slider", name="Start")
    phone.get_by_role("button", name="Play").click()
    expect(slider).not_to_have_value("0")
    phone.get_by_role("button", name="Pause").click()
    paused_at = slider.input_value()
    phone.wait_for_timeout(500)
    assert slider.input_value() == paused_at


def test_an_edit_and_a_rerun_reach_the_book(html):
    published = nbformat.read(download(html, EDITED), 4)
    committed = nbformat.read(ROOT / "notebooks" / f"{EDITED}.ipynb", 4)
    assert any(AFTER in cell.source for cell in published.cells)
    assert pictures(published)[0] != pictures(committed)[0]


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_download_needs_neither_sphinx_nor_its_neighbours(html, origin, name):
    cells = nbformat.read(download(html, name), 4).cells
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    texts = [cell.source for cell in cells if cell.cell_type == "markdown"]
    text = "\n".join(texts + [data.get("text/markdown", "") for data in outputs])
    assert not re.findall(r"\{[\w:-]+\}`|^(?:```|:::)+\{.*", text, re.MULTILINE)
    for link in re.findall(r"\]\(([^)#\s]+)[)#]", text):
        assert link.startswith("http")
        if link.startswith(REPOSITORY):
            assert (ROOT / link.removeprefix(f"{REPOSITORY}/blob/{origin[1]}/")).is_file()
    with_scripts = [data for data in outputs if "<script" in data.get("text/html", "")]
    assert all("image/png" in data for data in with_scripts)  # for GitHub, which runs none


def test_the_buttons_lead_to_the_repository_and_to_what_the_workflow_pushes(html):
    text = (html / "notebooks" / "capacity.html").read_text("utf-8")
    assert f'href="{REPOSITORY}"' in text
    colab = r"https://colab.research.google.com/github/example/cllib/blob/(\w+)/([\w./]+)"
    branch, path = re.search(colab, text).groups()
    assert html / "_sources" / path == download(html, "capacity")
    workflow = yaml.safe_load((ROOT / ".github" / "workflows" / "book.yml").read_text("utf-8"))
    assert f"git push --force origin {branch}\n" in workflow["jobs"]["colab"]["steps"][-1]["run"]


def test_colabs_first_cell_installs_the_library_and_the_stored_runs(html, origin, tmp_path):
    """In an environment that borrows this one's packages, all but cllib."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    cells = nbformat.read(download(html, "capacity"), 4).cells
    first = next(cell.source for cell in cells if cell.cell_type == "code")
    then = [
        "import cllib.book.player",
        "from cllib.book.study import Study",
        "print(cllib.book.player._SCRIPT.resolve(strict=True), Path.cwd(), sep='\\n')",
        "print(len(Study('capacity').stored('curve')), 'runs')",
    ]
    (tmp_path / "cells.ipy").write_text("\n".join([first, first, *then]))  # twice, as a reader may
    offline = {
        "GIT_ALLOW_PROTOCOL": "file",
        "GIT_CONFIG_COUNT": "1",
        "GIT_CONFIG_KEY_0": f"url.{origin[0].as_uri()}.insteadOf",
        "GIT_CONFIG_VALUE_0": REPOSITORY,
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_CACHE_DIR": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this as "build isolation: no"
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "PYTHONPATH": "",
    }
    python = environment / "bin" / "python"
    printed = run(python, "-m", "IPython", "cells.ipy", cwd=tmp_path, **offline)
    assert printed.splitlines()[-3:] == [
        str(packages / "cllib" / "book" / "player.js"),
        str(tmp_path / "cllib-book"),
        "3 runs",
    ]


@pytest.fixture(scope="module")
def lab(html, tmp_path_factory):
    """JupyterLab's address and token. It has a trusted download, and a committed notebook."""
    home, folder = tmp_path_factory.mktemp("jupyter"), tmp_path_factory.mktemp("downloads")
    shutil.copy(download(html, "sequential_tasks"), folder)
    shutil.copy(ROOT / "notebooks" / f"{EDITED}.ipynb", folder)
    own = {f"JUPYTER_{kind}_DIR": str(home) for kind in ("CONFIG", "DATA", "RUNTIME")}
    run(BIN / "jupyter", "trust", "sequential_tasks.ipynb", cwd=folder, **own)
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    every_cell = (
        home / "lab/user-settings/@jupyterlab/notebook-extension/tracker.jupyterlab-settings"
    )
    every_cell.parent.mkdir(parents=True)
    every_cell.write_text(json.dumps({"windowingMode": "none"}))
    with subprocess.Popen(
        [BIN / "jupyter-lab", *options], cwd=folder, env=os.environ | own
    ) as server:
        try:
            deadline = time.monotonic() + 120
            while not list(home.glob("jpserver-*-open.html")):  # written after its .json
                assert server.poll() is None and time.monotonic() < deadline
                time.sleep(0.2)
            yield json.loads((home / f"jpserver-{server.pid}.json").read_text())
        finally:
            server.terminate()


@pytest.fixture
def open_in_lab(browser, lab):
    page = browser.new_page(viewport={"width": 1300, "height": 850})
    page.set_default_timeout(120_000)
    page.route(lambda url: not url.startswith(lab["url"]), lambda route: route.abort())

    def open_notebook(name):
        page.goto(f"{lab['url']}doc/tree/{name}.ipynb?token={lab['token']}")
        return page.locator(".jp-Notebook:visible")

    yield open_notebook
    page.close()


def test_a_download_reads_right_in_jupyterlab(open_in_lab):
    notebook = open_in_lab("sequential_tasks")
    expect(notebook.get_by_text("C4: reproduced")).to_be_visible()
    expect(notebook.get_by_role("slider").first).to_be_visible()
    move_by_keyboard(notebook.locator(".player").first)
    expect(notebook.locator("summary", has_text="Solution").first).to_be_visible()
    expect(notebook.locator("details[open]")).to_have_count(0)


def test_an_edit_and_a_rerun_change_the_figure_in_jupyterlab(open_in_lab):
    notebook = open_in_lab(EDITED)
    page, figure = notebook.page, notebook.locator(".jp-RenderedImage img").first
    before = figure.get_attribute("src")
    notebook.locator(".cm-line", has_text=BEFORE).click()
    for key in ("End", "Shift+Home"):
        page.keyboard.press(key)
    page.keyboard.insert_text(AFTER)
    expect(notebook.locator(".cm-line", has_text=AFTER)).to_be_visible()
    figure.click()  # selects its cell
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.ready")
    for command in ("notebook:run-all-above", "notebook:run-cell"):
        page.evaluate("async name => { await jupyterapp.commands.execute(name) }", command)
    expect(figure).to_have_attribute("src", re.compile("^data:image/png"))
    assert figure.get_attribute("src") != before
    expect(notebook.locator("[data-mime-type='application/vnd.jupyter.stderr']")).to_have_count(0)
