"""A video's filmstrip and timeline, in Chromium."""

import re
from contextlib import closing

import cv2
from playwright.sync_api import expect

from figleaf.settings import load_settings
from figleaf.tasks.worker_process import WorkerProcess
from tests.api.clients import sqlite_only
from tests.database.rows import enqueue_images
from tests.media.videos import create_pan, create_scene, encode_video

pytestmark = sqlite_only


def test_a_flagged_moment_is_marked_and_selectable(open_page, intake, notifier):
    frames = create_pan(300)
    grey = cv2.cvtColor(create_scene(1), cv2.COLOR_RGB2GRAY)
    frames[75] = cv2.cvtColor(grey, cv2.COLOR_GRAY2RGB)
    enqueue_images(intake, content=encode_video(frames))
    with closing(WorkerProcess(load_settings(), "test", notifier)) as worker:
        worker.drain()
    page = open_page("ada")
    expect(page.locator(".filmstrip img").first).to_have_css("filter", re.compile("blur"))
    assert page.locator(".filmstrip button").count() > 5
    mark = page.locator(".timeline .flagged").filter(has_text="Frame 76 at 0:02.5")
    expect(mark).to_have_attribute("cx", re.compile(r"^25(\.0+)?%"))
    page.locator(".filmstrip button").first.click()
    mark.dispatch_event("click")  # the mark of the next frame overlaps it
    expect(page.locator(".captions [data-current]")).to_contain_text("Frame 76 at 0:02.5")
