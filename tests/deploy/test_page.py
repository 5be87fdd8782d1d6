"""The status page in headless Chromium, behind a token."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import story
from browser import launch
from gradvitals import Agent
from gradvitals_protocol.keys import Keys, new_token
from processes import CollectorProcess

TOKEN, NASTY = new_token(), '../<img src=x onerror="window.hit=1"> & #é'
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with CollectorProcess(tmp_path_factory.mktemp("served"), token=TOKEN) as process:
        story.train("the story", process.endpoint, token=TOKEN)
        yield process


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def page(browser, served):
    page, errors, requests = (
        browser.new_page(http_credentials={"username": "me", "password": Keys(TOKEN).read_credential}),
        [],
        [],
    )
    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    page.on("request", lambda request: requests.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert [url for url in requests if not url.startswith((served.url, "data:"))] == []


def test_the_list_leads_to_a_run_with_its_charts_and_evidence(page, served):
    page.goto(served.url)
    expect(page.get_by_role("row", name="the story")).to_contain_text("2 critical")
    page.get_by_role("link", name="the story").click()
    expect(page.locator("#norm .mark")).to_have_count(3)
    expect(page.locator("details[open]").get_by_role("row", name="b150")).to_contain_text(f"{story.loss_at(150):.4g}")
    (missing := page.locator("details", has_text="missing_gradients")).locator("summary").click()
    expect(missing.get_by_role("row", name="layer0.weight")).to_contain_text("missing")
    expect(page.locator("#layers")).to_contain_text("layer2")
    expect(page.locator("#ranks")).to_contain_text("2 closed")
    expect(page.get_by_role("row", name="first_non_finite_step")).to_contain_text("420")
    page.locator("#loss svg").hover(position={"x": 54, "y": 50})
    expect(page.locator("#loss .readout")).to_have_text("step 0: 7")


def test_an_alerts_link_opens_its_incident(page, served):
    [link] = [key[3] for key in served.metrics("the story") if key[:2] == ("alert_timestamp_seconds", "non_finite")]
    page.goto(link)
    expect(page.locator("details[open]")).to_contain_text("16 values: 0 zero, 1 NaN, 0 Inf")


def test_a_live_run_updates_and_its_names_stay_text(page, served):
    with Agent(NASTY, endpoint=served.endpoint, token=TOKEN) as agent:
        agent.audit()
        page.goto(served.url)
        page.get_by_role("link", name=NASTY).click()
        expect(page.locator("h1")).to_have_text(NASTY)
        expect(page.locator("#loss")).to_contain_text("No finite loss has been reported")
        agent.publish(0, {NASTY: np.zeros(1)}, loss=0.0)
        agent.publish(1, {NASTY: np.array([np.inf])}, loss=0.0, batch=NASTY)
        expect(page.locator("details[open]").get_by_role("cell", name=NASTY)).to_have_count(2)
    assert page.evaluate("() => [window.hit, document.querySelectorAll('img').length]") == [None, 0]
    assert "NaN" not in page.locator("#loss").inner_html()


def test_a_scalers_routine_skips_are_folded_away_and_paint_nothing_red(page, served):
    with Agent("scaled", endpoint=served.endpoint, token=TOKEN) as agent:
        for step in range(600):
            agent.publish(step, {"w": np.array([1.0 if step % 50 else np.inf])}, loss_scale=2, skipped=not step % 50)
    page.goto(f"{served.url}/?run=scaled")
    expect(page.locator("#incidents summary:visible")).to_have_text(["12 of severity info"])
    assert set(json.loads(served.get("/api/status/scaled"))["layers"]["peaks"][0]) == {0.5}


def test_it_says_when_there_is_no_such_run_or_no_collector(page, served):
    page.goto(f"{served.url}/?run=absent")
    expect(page.get_by_role("alert")).to_have_text("no run 'absent'")
    served.kill()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    served.start()


def test_a_program_still_gets_the_list_as_json(served):
    assert {"run": "the story", "state": "finished", "step": 459} in json.loads(served.get("/"))
