import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from figleaf.core.errors import UnavailableError
from figleaf.database import workers
from figleaf.database.connection import StatementGroup
from figleaf.database.tables import workers as table
from tests.database.rows import count_rows
from tests.servers import wait_until


def test_a_failed_group_commit_raises_in_each_thread_and_stores_nothing(database):
    commits = StatementGroup(database.write, lambda connection, xs: [x(connection) for x in xs])
    started, resumed = threading.Event(), threading.Event()

    def block_commit(_):
        started.set()
        return resumed.wait(60)

    def raise_error(_):
        raise UnavailableError("unavailable")

    record_heartbeat = partial(workers.record_heartbeat, name="a", problem=None)
    with ThreadPoolExecutor(3) as executor:
        first = executor.submit(commits.submit, block_commit)
        started.wait(60)
        group = [
            executor.submit(commits.submit, change) for change in (record_heartbeat, raise_error)
        ]
        wait_until(lambda: len(commits._pending) == 2)
        resumed.set()
    assert first.result() is True
    assert [str(future.exception()) for future in group] == ["unavailable", "unavailable"]
    assert count_rows(database, table) == 0
    commits.submit(record_heartbeat)
    assert count_rows(database, table) == 1
