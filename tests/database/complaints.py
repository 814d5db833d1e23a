"""Reports, appeals and a policy with rules, without the API."""

from figleaf.core.policy import Policy
from figleaf.database import policies
from figleaf.database.keys import ApiKey
from figleaf.services.review.complaints import ComplaintRequest, accept_complaint
from figleaf.settings import load_settings
from figleaf.storage.blobs import open_blob_store

PLATFORM_KEY = ApiKey("platform", ("submit",), "0" * 64)
RULES = [
    {"name": "nudity", "title": "No nudity", "reasons": ["sexual"]},
    {"name": "violence", "title": "No graphic violence", "reasons": ["gore"]},
    {"name": "counterfeit", "title": "No <i>counterfeit</i> goods", "reasons": []},
]
RULES_POLICY = Policy("default", 2, rules=RULES)


def store_rules(database):
    with database.write() as connection:
        policies.store_policy(connection, RULES_POLICY)


def file_complaint(database, record, kind="report", **fields):
    """Return the complaint about `record` with `fields`, and whether it is new."""
    settings, request = load_settings(), ComplaintRequest(kind, **fields)
    blobs = open_blob_store(settings)
    return accept_complaint(settings, database, blobs, record, request, PLATFORM_KEY)
