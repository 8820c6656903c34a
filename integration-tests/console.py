"""Uses the web console in headless Chromium, for tests/suite/console.rs, which prepares the folder.

usage: console.py fleet|demo URL
"""

import csv
import os
import re
import ssl
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPSConnection
from pathlib import Path
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Locator, Page, Route, expect, sync_playwright

FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
# Only there to end a test that has gone wrong.
PATIENCE_MS = 120_000
MOST_TAB_STOPS = 60


@contextmanager
def window(browser: Browser, url: str) -> Iterator[Page]:
    """A page without cookies, which may not ask other hosts, break its policy or have a script fail."""
    context = browser.new_context(base_url=url, ignore_https_errors=True)
    context.set_default_timeout(PATIENCE_MS)
    faults: list[str] = []

    def refuse(route: Route) -> None:
        faults.append(f"asked for {route.request.url}")
        route.abort()

    context.route(re.compile(r"^(?!https?://127\.0\.0\.1:)"), refuse)
    page = context.new_page()
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda line: faults.append(line.text) if "Security Policy" in line.text else None)
    yield page
    assert not faults, faults
    context.close()


def link(page: Page, name: str) -> Locator:
    return page.get_by_role("link", name=name, exact=True).first


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def rows(page: Page, table: str) -> list[list[str]]:
    found = page.get_by_role("region", name=table, exact=True).locator("tbody tr")
    expect(found.first).to_be_visible()
    return found.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")


def tab_to(target: Locator) -> None:
    # By its markup, since a live page replaces its elements, and to find one by its role each time is slow.
    wanted = target.evaluate("target => target.outerHTML")
    for _ in range(MOST_TAB_STOPS):
        if target.page.evaluate("document.activeElement.outerHTML") == wanted:
            return
        target.page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {target}")


def follow(target: Locator) -> None:
    """Opens a link or sends a form, by keyboard."""
    tab_to(target)
    with target.page.expect_event("load"):
        target.page.keyboard.press("Enter")


def log_in(page: Page, role: str, path: str = "/") -> None:
    page.goto(path)
    tab_to(page.get_by_label("Token"))
    page.keyboard.insert_text(Path(f"{role}.token").read_text().strip())
    follow(button(page, "Log in"))
    assert urlsplit(page.url).path == path, page.url


def form_secret(page: Page) -> str:
    return page.locator("[name=csrf]").first.input_value()


def operator_runs_the_job(page: Page) -> str:
    """Without a mouse. Gives the run's address."""
    log_in(page, "operator")
    follow(link(page, "Jobs"))
    follow(link(page, "job"))
    tab_to(page.get_by_label("Parameter file"))
    page.keyboard.type("people.csv")
    follow(button(page, "Start"))
    run, heading = page.url, page.get_by_role("heading", level=1)
    expect(heading).to_have_text("job running")
    tab_to(link(page, "write"))
    print("it is running", flush=True)
    expect(heading).to_have_text("job succeeded")
    # So the page was not loaded again, and its updates left the keyboard where it was.
    expect(link(page, "write")).to_be_focused()
    assert rows(page, "Receipt")[1][2:6] == ["2", "1", "0", "1"]
    return run


def names_and_values_stay_text(page: Page, run: str) -> None:
    follow(link(page, "write"))
    follow(link(page, "Mapping"))
    mapping = {row[0]: row[2:] for row in rows(page, "Mapping")}
    assert mapping["<script>"][:2] == ["<script>", "read"], mapping
    assert mapping["note"][0].startswith("unlinked"), mapping
    follow(link(page, "Script"))
    expect(page.locator("pre")).to_contain_text('"<script>"')
    follow(link(page, "Data"))
    assert rows(page, "Rows") == [["1", "<b>Ada</b>", "2", "NULL"]]
    expect(page.locator("main script, main b")).to_have_count(0)

    page.goto(run)
    follow(link(page, "Rejected rows"))
    [[*_, column, _, record]] = rows(page, "Rejected rows")
    assert column == "=1+1" and '"<script>":"<b>Bo</b>"' in record, record
    tab_to(link(page, "Download CSV"))
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    text = download.value.path().read_text(encoding="utf-8")
    assert text.startswith("\ufeff")
    [reject] = csv.DictReader(text[1:].splitlines())
    assert reject["column"] == "'=1+1" and "x;'=2+2" in reject["record"], reject


def the_session_is_guarded(page: Page) -> None:
    [cookie] = page.context.cookies()
    flags = [cookie[key] for key in ("name", "httpOnly", "secure", "sameSite")]
    assert flags == ["__Host-rowferry", True, True, "Lax"], flags
    assert cookie["value"] not in Path("operator.token").read_text()

    start = {"param.file": "people.csv"}
    for form, headers in [
        (start, {}),
        ({**start, "csrf": "0" * 64}, {}),
        ({**start, "csrf": form_secret(page)}, {"sec-fetch-site": "same-site"}),
    ]:
        answer = page.request.post("/jobs/job/start", form=form, headers=headers)
        assert answer.status == 403 and "the form is" in answer.text(), answer.text()

    policy = page.request.get("/").headers["content-security-policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy

    follow(button(page, "Log out"))
    page.context.add_cookies([cookie])
    assert urlsplit(page.request.get("/").url).path == "/login"


def viewer_only_looks(page: Page, run: str) -> None:
    log_in(page, "viewer", "/jobs/job")
    expect(link(page, "Step write succeeded")).to_be_visible()
    expect(button(page, "Start")).to_have_count(0)
    form = {"param.file": "people.csv", "name": "more", "csrf": form_secret(page)}
    refused = [page.request.post(path, form=form) for path in ("/jobs/job/start", "/agents")]
    refused += [page.request.get(f"{run}/{name}") for name in ("rejects", "rejects.csv")]
    for answer in refused:
        assert answer.status == 403 and "role" in answer.text(), answer.text()
    for step in ("read", "write"):
        text = page.request.get(f"/jobs/job/steps/{step}?tab=data").text()
        assert "role" in text and 'class="problem"' in text and "Ada" not in text, text
    page.goto(run)
    expect(link(page, "Rejected rows")).to_have_count(0)


def admin_manages_agents(page: Page) -> None:
    log_in(page, "admin", "/agents")
    page.get_by_label("New agent's name").fill("barge")
    button(page, "Invite").click()
    expect(page.locator("pre")).to_contain_text("ROWFERRY_JOIN=rf1_")
    page.goto("/agents/ship/browse?connection=files&name=people.csv")
    assert [row[0] for row in rows(page, "Columns")] == ["id", "<script>", "=1+1"]
    link(page, "ship").click()
    page.get_by_text("Revoke this agent").click()
    button(page, "Revoke ship").click()
    assert [row[0] for row in rows(page, "Agents")] == ["local"]


def fleet(browser: Browser, url: str) -> None:
    # The browser is told to take any certificate, so this checks that it is the configured one.
    server = HTTPSConnection(urlsplit(url).netloc, context=ssl.create_default_context(cafile="web.crt"))
    server.request("GET", "/healthz")
    assert server.getresponse().status == 200
    with window(browser, url) as page:
        run = operator_runs_the_job(page)
        names_and_values_stay_text(page, run)
        the_session_is_guarded(page)
        page.context.clear_cookies()
        viewer_only_looks(page, run)
        page.context.clear_cookies()
        admin_manages_agents(page)


def demo(browser: Browser, url: str) -> None:
    with window(browser, url) as page:
        page.goto(url)
        expect(page.get_by_text("Agents online: 3 of 3")).to_be_visible()
        [cookie] = page.context.cookies()
        assert cookie["httpOnly"] and cookie["sameSite"] == "Lax"
        page.set_viewport_size({"width": 360, "height": 640})
        page.goto("/jobs/revenue")
        expect(page.locator(".flow .host")).to_have_text(["north", "south", "local"])
        expect(page.locator(".flow .node.succeeded")).to_have_count(5)
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def main() -> None:
    story, url = sys.argv[1:]
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=os.environ["ROWFERRY_CHROMIUM"], args=FLAGS)
        {"fleet": fleet, "demo": demo}[story](browser, url)


if __name__ == "__main__":
    main()
