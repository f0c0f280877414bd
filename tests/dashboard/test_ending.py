"""What open pages show when a run of the real command ends, and when it is resumed."""

import signal
import socket
from urllib.parse import urlsplit

import pytest

from coral_mcp import Run, text
from coral_mcp.analysis.views import Views
from coral_mcp.concurrency import in_thread
from coral_mcp.run import address as doorbell
from coral_mcp.run import control, members
from tests.support.browser import chromium
from tests.support.runs import coral_json, started, write_task

expect = pytest.importorskip("playwright.async_api", reason="The playwright package is not installed.").expect
pytestmark = pytest.mark.anyio

# Headless Chromium never hides a tab.
HIDE = """() => {
  Object.defineProperty(document, "hidden", { value: true });
  document.dispatchEvent(new Event("visibilitychange"));
}"""
STATE = ".name .badge"


@pytest.fixture
async def context():
    async with chromium() as browser:
        yield await browser.new_context()


async def tab(context, address, page=None, hidden=False):
    opened = await context.new_page()
    await opened.goto(f"{address.split('#')[0]}#/{page}" if page else address)
    await expect(opened.locator("main")).to_be_visible()
    if hidden:
        await opened.evaluate(HIDE)
    return opened


async def expect_status(page, found):
    await expect(page.locator(".name")).to_contain_text(f"{found['state']} {found['reason']}")
    await expect(page.get_by_role("button", name="Stop")).to_have_count(0)
    for agent in found["agents"]:
        cells = page.locator("#agents tr", has_text=agent["name"]).locator("td")
        await expect(cells.nth(2).locator(".badge")).to_have_text(agent["state"])
        await expect(cells.nth(3)).to_have_text(str(agent["attempts"]))
    if await page.locator("#page-overview").count():
        best = page.locator("#cards section").first
        await expect(best.locator(".big")).to_have_attribute("title", text.score(found["best"]["score"]))
        await expect(best.locator(".id").first).to_have_text(found["best"]["id"])
        await expect(page.locator("#held-out .id")).to_have_text([row["id"] for row in found["final"]])


async def test_every_tab_of_the_readme_run_ends_equal_to_status(context, tmp_path):
    command = ("run", "circle_packing", "--agents", "tuner:2", "--max-attempts", 6, "--sandbox", "process")
    with started(*command, cwd=tmp_path) as server, await in_thread(server.store) as store:
        names = [agent.name for agent in store.agents.all()]
        members.pause(store, names)  # Until the tabs are open.
        overview = await tab(context, Run(store).dashboard_url())
        # More than the six connections that a browser makes to one server.
        hidden = [await tab(context, Run(store).dashboard_url(), "agents", hidden=True) for _ in range(6)]
        await expect(overview.locator(STATE)).to_have_text("running")
        members.resume(store, names)
        assert await in_thread(server.process.wait, 200) == 0
    found = await in_thread(coral_json, "status", server.folder, cwd=tmp_path)
    assert (found["state"], found["attempts"]) == ("stopped", 6)
    for page in (overview, *hidden):
        await expect_status(page, found)
    await expect(overview.locator("#problem")).to_contain_text("this is how the run ended")
    await overview.get_by_role("link", name="Agents", exact=True).click()
    await expect(overview.locator("#page-agents")).to_be_visible()


async def test_a_page_follows_each_resume_and_each_way_to_end(context, tmp_path):
    seed = {"solution.py": "SIZE = 1.5\n\ndef run():\n    return SIZE\n"}
    task = write_task(tmp_path / "task", seed=seed, grader={"workers": 1, "final": {}})
    folder = tmp_path / "run"
    with started("serve", task, "--run-dir", folder, "--sandbox", "process", cwd=tmp_path) as server:
        store = await in_thread(server.store)
        pages = [await tab(context, Run(store).dashboard_url())]
        await in_thread(control.stop, store)
    with store, started("dashboard", folder, cwd=tmp_path) as viewer:
        await expect_status(pages[0], Views(store).status())
        await in_thread(viewer.wait_for, "until Ctrl-C")
        pages.append(await tab(context, viewer.output.split()[0]))

        async def expect_everywhere(state, reason):
            found = Views(store).status()
            assert (found["state"], found["reason"]) == (state, reason)
            for page in pages:
                await expect_status(page, found)

        with started("resume", folder, cwd=tmp_path) as server:
            for page in pages:
                await expect(page.locator(STATE)).to_have_text("running")
            server.kill()
        await expect(pages[0].locator(STATE)).to_have_text("disconnected")
        await expect(pages[1].locator(".name")).to_contain_text("stopped the server ended abruptly")

        with started("resume", folder, cwd=tmp_path) as server:
            await expect(pages[0].locator(STATE)).to_have_text("running")
            with stalled_browser(store):
                server.process.send_signal(signal.SIGINT)
                await in_thread(server.process.wait, 60)
        await expect_everywhere("stopped", "interrupted")

        with started("resume", folder, "--agents", "tuner", "--max-attempts", 3, cwd=tmp_path) as server:
            await in_thread(server.process.wait, 200)
        assert Views(store).status()["final"]
        await expect_everywhere("stopped", "the attempt budget is spent")

        with started("resume", folder, "--max-attempts", 1000, cwd=tmp_path) as server:
            await expect(pages[0].locator(STATE)).to_have_text("running")
            store.supervision.order(store.agents.all()[0].name, "parked")
            doorbell.notify_server(store)
            assert await in_thread(server.process.wait, 200) == 1
        await expect_everywhere("stopped", "no agent can go on")


def stalled_browser(store):
    """Opens an event stream and never reads it."""
    address = urlsplit(Run(store).dashboard_url())
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.connect((address.hostname, address.port))
    headers = f"Host: {address.netloc}\r\nAuthorization: Bearer {address.fragment.removeprefix('token=')}"
    connection.sendall(f"GET {address.path}api/changes HTTP/1.1\r\n{headers}\r\n\r\n".encode())
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection
