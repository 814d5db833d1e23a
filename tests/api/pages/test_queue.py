import asyncio

from fastapi import BackgroundTasks

from figleaf.api.pages import queue
from tests.api.clients import sqlite_only
from tests.database.reviews import create_moderated_image


@sqlite_only
def test_long_queue_is_counted_in_the_background(database, monkeypatch):
    monkeypatch.setattr(queue, "MAX_UNCACHED_SIZE", 1)
    monkeypatch.setattr(queue, "FRESH_SECONDS", 0)
    counter, background_tasks, sizes = queue.QueueCounter(database), BackgroundTasks(), []
    for _ in range(3):
        create_moderated_image(database)
        sizes.append(counter.get_groups(background_tasks)[0].size)
    assert sizes == [1, 2, 2]
    asyncio.run(background_tasks())
    assert counter.get_groups(BackgroundTasks())[0].size == 3
