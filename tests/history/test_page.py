import json
import re
import shutil

import pytest

from reyn import Fleet
from reyn.history import History
from reyn.testing import ScriptedModel
from tests.support.past import command, fan_out, obedient, tell
from tests.support.team import project

MARKUP = "</script><script>window.ran = 1</script><img src=x onerror='window.ran = 1'><!--"
QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)


def page_of(root):
    command(root, "trace", "--all", "--html", root / "trace.html")
    return root / "trace.html"


def requests_in(file):
    data = json.loads(re.search('id="data">(.*?)</script>', file.read_text("utf-8"))[1])
    for request in data["requests"].values():
        texts, link = [], request["history"]
        while link >= 0:
            link, text = data["links"][link]
            texts.insert(0, text)
        messages = [json.loads(data["texts"][text]) for text in (request["system"], *texts)]
        yield {"messages": messages, **json.loads(data["texts"][request["offer"]])}


def as_sent(model):
    return [{"messages": r.messages, "tools": r.tools, "schema": r.schema} for r in model.requests]


def test_it_holds_every_request_exactly_as_it_was_sent(tmp_path):
    model, _ = fan_out(tmp_path, MARKUP)
    assert sorted(requests_in(page_of(tmp_path)), key=str) == sorted(as_sent(model), key=str)


def test_that_holds_in_json_mode_and_across_compaction(tmp_path):
    small = {"model": "acme/small", "tool_mode": "json", "context_window": 8000, "max_tokens": 100}
    project(tmp_path, model="standard", models={"standard": small})
    model = ScriptedModel(obedient)
    with Fleet.open(tmp_path, model=model) as fleet:
        for number in range(20):
            fleet.ask("default", f"{number} {'word ' * 200}")
    assert any(request.purpose == "compaction" for request in model.requests)
    assert list(requests_in(page_of(tmp_path))) == as_sent(model)


def test_it_replaces_an_earlier_page_and_no_other_file(tmp_path):
    tell(project(tmp_path), "one")
    page_of(tmp_path)
    tell(tmp_path, "the second")
    assert "the second" in page_of(tmp_path).read_text("utf-8")
    (tmp_path / "index.html").write_text("<!doctype html>\n<title>Mine</title>")
    assert "choose another" in command(tmp_path, "trace", "--html", tmp_path / "index.html", code=2).stderr
    assert "Mine" in (tmp_path / "index.html").read_text()


@pytest.mark.parametrize("words", ["trace --html", "export -o"])
def test_a_missing_folder_is_named(tmp_path, words):
    tell(project(tmp_path), "one")
    assert "cannot write" in command(tmp_path, *words.split(), tmp_path / "no/file", code=2).stderr


def test_twice_the_turns_take_twice_the_bytes(tmp_path):
    sizes = []
    for turns in (1, 40, 40):
        tell(project(tmp_path), *(f"message {len(sizes)} {number}" for number in range(turns)))
        sizes.append(page_of(tmp_path).stat().st_size)
    assert sizes[2] - sizes[1] < 1.1 * (sizes[1] - sizes[0])


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or pytest.fail("These tests need Chromium: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a file, and afterwards checks that it asked for nothing else and raised nothing."""
    page, requests, problems = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))

    def show(file):
        page.goto(file.as_uri())
        return page

    yield show
    assert (requests, problems) == ([page.url], [])
    page.close()


def lane(page, agent):
    return page.locator(".lane", has=page.locator(".name").get_by_text(agent, exact=True))


@pytest.mark.browser
def test_a_click_on_a_span_shows_its_prompt_and_reply(tmp_path, show):
    model, _ = fan_out(tmp_path)
    page = show(page_of(tmp_path))
    assert page.locator(".name").all_inner_texts() == ["", "lead", "tea", "coffee"]
    page.check("#even")
    lane(page, "coffee").locator(".model").last.click()
    sent = [request for request in model.requests if request.agent == "coffee"][-1]
    shown = page.locator("#detail pre").all_text_contents()
    assert shown[0] == "Strong." and {sent.messages[0]["content"], sent.messages[-1]["content"]} <= set(shown)


@pytest.mark.browser
def test_the_slider_moves_through_the_log(tmp_path, show):
    fan_out(tmp_path)
    page, top = show(page_of(tmp_path)), History(tmp_path).trace()
    at_the_end = page.locator("#cursor").bounding_box()["x"]
    assert page.locator("#topology .busy").count() == 0
    page.press("#slider", "Home")
    assert page.inner_text("#position").startswith(f"event {top.id} ")
    assert "user_message" in page.inner_text("#events .now")
    assert (
        page.locator("#cursor").bounding_box()["x"]
        == page.locator(".span").first.bounding_box()["x"]
        < at_the_end
    )
    page.fill("#slider", str(top.children[2].id - top.id))
    assert page.locator("#topology .busy text").all_text_contents() == ["lead", "tea", "coffee"]
    assert page.locator("#topology .waiting").count() == 2
    assert "drinks: team" in page.inner_text("#wiring")


@pytest.mark.browser
def test_a_chain_opens_at_its_end_also_after_a_shorter_one(tmp_path, show):
    _, long = fan_out(tmp_path)
    tell(tmp_path, "short", agent="tea")
    page = show(page_of(tmp_path))
    page.select_option("#chain", "0")
    last = list(History(tmp_path).events(long))[-1]["seq"]
    assert page.input_value("#slider") == page.get_attribute("#slider", "max")
    assert page.inner_text("#position").startswith(f"event {last} ")


@pytest.mark.browser
def test_markup_in_a_message_stays_text(tmp_path, show):
    fan_out(tmp_path, MARKUP)
    page = show(page_of(tmp_path))
    assert page.locator("#detail pre").first.text_content() == MARKUP
    page.check("#even")
    lane(page, "lead").locator(".model").first.click()
    assert MARKUP in page.locator("#detail pre").all_text_contents()
    assert page.evaluate("[window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]


@pytest.mark.browser
def test_ten_thousand_events_open_with_only_the_nearby_ones_drawn(tmp_path, show):
    tell(project(tmp_path), *(f"message {number}" for number in range(2000)))
    page = show(page_of(tmp_path))
    page.select_option("#chain", "-1")
    assert int(page.get_attribute("#slider", "max")) >= 9999
    page.fill("#slider", "5000")
    assert page.locator("#events div").count() <= 80
    assert page.locator(".span.agent").count() == 2000
