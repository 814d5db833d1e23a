import subprocess
import sys

from sqlalchemy import event

from figleaf.database import list_entries
from figleaf.services import hash_lists
from figleaf.services.policy_cache import PolicyCache
from tests.database.reviews import Moderator, create_moderated_image
from tests.hashing import compute_sha256


def is_blocked(cache, data):
    return bool(cache.lists.match(compute_sha256(data).value.hex()).blocked)


def test_refresh_without_changes_runs_one_query(database):
    cache, queries = PolicyCache(), []
    hash_lists.import_hashes(database, "block", [compute_sha256(b"a")])
    cache.refresh(database)
    event.listen(database.engine, "before_execute", lambda *arguments: queries.append(arguments))
    cache.refresh(database)
    assert len(queries) == 1


def test_refresh_loads_only_new_entries_and_detects_removals(database, monkeypatch):
    cache, iter_entries, loaded = PolicyCache(), list_entries.iter_entries, []
    hash_lists.import_hashes(database, "block", [compute_sha256(b"a"), compute_sha256(b"b")])
    cache.refresh(database)
    monkeypatch.setattr(
        list_entries, "iter_entries", lambda *args: loaded.extend(iter_entries(*args)) or loaded
    )
    hash_lists.import_hashes(database, "block", [compute_sha256(b"c")])
    cache.refresh(database)
    assert [entry for _, _, entry in loaded] == [compute_sha256(b"c")]
    monkeypatch.setattr(list_entries, "iter_entries", iter_entries)
    with database.write() as connection:
        list_entries.remove_hashes(connection, "block", [compute_sha256(b"a")])
    cache.refresh(database)
    assert [is_blocked(cache, data) for data in (b"a", b"b", b"c")] == [False, True, True]


def test_loading_without_a_database_creates_none_and_imports_no_heavy_library(home):
    program = (
        "import sys; from figleaf import settings; from figleaf.services import policy_cache;"
        "policy_cache.load_policy_cache(settings.load_settings());"
        "print({'sqlalchemy', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert list(home.iterdir()) == []


def test_refresh_detects_a_new_hold_and_its_release(database):
    cache, admin = PolicyCache(), Moderator(database, "root", "admin")
    image = create_moderated_image(database)

    def is_held_after_refresh():
        cache.refresh(database)
        return cache.lists.match(image.sha256).held is not None

    assert not is_held_after_refresh()
    held = admin.decide(image, "escalate")
    assert is_held_after_refresh()
    with database.write() as connection:  # a removal rebuilds the lists, and must keep the holds
        assert list_entries.remove_source(connection, image.id)
    assert is_held_after_refresh()
    admin.decide(held, "release")
    assert not is_held_after_refresh()
