import logging

from figleaf.runtime.logs import OutageLogger


def test_outage_is_logged_once_until_its_message_changes_or_it_ends(caplog):
    outage_log = OutageLogger(logging.getLogger(__name__))
    for message in ("database down", "database down", "disk 100% full"):
        outage_log.warn_once(message)
    outage_log.reset()
    outage_log.warn_once("disk 100% full")
    assert caplog.messages == ["database down", "disk 100% full", "disk 100% full"]
