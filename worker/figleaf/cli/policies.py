"""`figleaf policies`: listing, applying and replaying policies."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from figleaf.cli.common import connect_database, print_notes
from figleaf.core.errors import FigleafError
from figleaf.core.findings import Thresholds

if TYPE_CHECKING:
    from figleaf.core.policy import Policy
    from figleaf.database.connection import Database
    from figleaf.services.replay import ReplayResult

app = typer.Typer(help="Set the thresholds and text rules that decide outcomes.")

OVER_HELP = "Use records of this policy. Default: the file's policy, or all records if it is new."
File = Annotated[Path, typer.Argument(metavar="FILE", help="A policy, in TOML.")]


@app.command("list")
def list_policies() -> None:
    """List every version of every policy, with the time it was applied."""
    from figleaf.core.policy import BUILT_IN_POLICIES
    from figleaf.database import policies

    with connect_database().read() as connection:
        stored = policies.list_stored_versions(connection)
        latest = policies.get_latest_policies(connection)
    versions = [(policy, "built in") for policy in BUILT_IN_POLICIES.values()]
    versions += [(policy, time.isoformat(timespec="seconds")) for policy, time in stored]
    for policy, since in sorted(versions, key=lambda version: version[0].name):
        print(policy.id, "in force" if latest[policy.name] == policy else "old", since, sep="\t")


@app.command("show")
def show_policy(name: Annotated[str, typer.Argument(help="A name, or NAME@VERSION.")]) -> None:
    """Print a policy as TOML, to read or to edit."""
    from figleaf.database import policies
    from figleaf.services.policy_file import get_active_thresholds, to_toml

    with connect_database().read() as connection:
        known = policies.get_latest_policies(connection) | policies.get_policies_by_id(connection)
        thresholds = get_active_thresholds(connection)
    if name not in known:
        raise FigleafError(f"there is no policy {name!r}; see `figleaf policies list`")
    print(to_toml(known[name], thresholds))


@app.command("apply")
def apply_file(file: File) -> None:
    """Apply a policy on every host. The one named `default` serves uploads that name none."""
    from figleaf.services.policy_file import apply_policy

    database = connect_database()
    policy, is_new = apply_policy(database, _read_policy_file(database, file))
    print(
        f"Applied {policy.id}." if is_new else f"{policy.id} has the same content, and is in force."
    )


@app.command("remove")
def remove_policy(name: str) -> None:
    """Remove a policy, so that new uploads that request it are rejected."""
    from figleaf.database import policies

    with connect_database().write() as connection:
        policies.remove_policy(connection, name)
    print(f"Removed {name}.")


@app.command("replay")
def replay_file(
    file: File,
    over: Annotated[str | None, typer.Option(metavar="NAME", help=OVER_HELP)] = None,
    days: Annotated[
        int | None, typer.Option(min=1, max=36500, help="Only the last N days.")
    ] = None,
) -> None:
    """Show from stored scores and text what a policy would have done. Nothing is changed."""
    from figleaf.database import policies
    from figleaf.services.replay import replay_policy

    database = connect_database()
    policy = _read_policy_file(database, file)
    with database.read() as connection:
        names = policies.get_latest_policies(connection, include_removed=True)
    if over and over not in names:
        raise FigleafError(f"there is no policy {over!r}; there are {', '.join(names)}")
    over = over or (policy.name if policy.name in names else None)
    result = replay_policy(database, policy, over, days)
    selection = f" that asked for {over}" if over else ""
    print(f"Replayed {result.outcomes.total():,} records{selection}, against what each one got.")
    _print_changes(result)
    _print_exclusions(result)


def _print_changes(result: ReplayResult) -> None:
    changed = {pair: count for pair, count in result.outcomes.items() if pair[0] != pair[1]}
    print(f"\nOutcomes changed: {sum(changed.values()):,}")
    for (before, after), count in sorted(changed.items()):
        print(f"  {before} -> {after}: {count:,}")
    flag_count = sum(count for (before, _), count in result.outcomes.items() if before != "allow")
    print(f"Flags lost: {result.flags_lost:,} of {flag_count:,}")
    if result.flags_lost:
        print(f"  blocked by a person since: {result.confirmed_flags_lost:,}")
        print("  the newest:", *result.lost_examples, sep="\n    ")
    saved, runs, seconds = result.network_runs_saved, result.network_runs, result.network_seconds
    if runs:
        print(f"Network time saved: {saved * seconds:,.1f} s of {runs * seconds:,.1f} s", end=" ")
        print(f"({saved:,} of {runs:,} runs, at the mean of {1000 * seconds:.1f} ms)")


def _print_exclusions(result: ReplayResult) -> None:
    """Print the records that the replay excluded, and the scores that it could not test."""
    added_time = f"about +{result.network_needed * result.network_seconds:,.1f} s"
    excluded = {
        "ended in an error": result.errors,
        "decided by a list, a hold or a decision on the same file": result.hash_matched,
        f"skipped the network, which this policy may run ({added_time})": result.network_needed,
        "moderated without a text rule, so their text was not read": result.without_text,
        "stored before schema 0002, without the scores of each view": result.without_view_scores,
    }
    if any(excluded.values()):
        print("\nLeft out:")
    for cause, count in excluded.items():
        if count:
            print(f"  {cause}: {count:,}")
    print()
    for score, count in result.missing_scores.items():
        print(f"No model scored {score} for {count:,} records, so its thresholds were not tested.")
    print("Stored scores show what would change, not which outcome is right.")


def _read_policy_file(database: Database, file: Path) -> Policy:
    """Read the policy in `file`, allowing the scores of every installed model and every preset."""
    from figleaf.database import models, policies
    from figleaf.detectors.embedding.prompts import load_built_in_categories
    from figleaf.detectors.onnx_classifier.preset import load_bundled_presets
    from figleaf.registry import catalog
    from figleaf.services.policy_file import get_active_thresholds, read_policy
    from figleaf.services.policy_warnings import iter_warnings

    with database.read() as connection:
        installed, active = models.list_models(connection), get_active_thresholds(connection)
        latest = policies.get_latest_policies(connection)
    defaults = {
        name: Thresholds(score.review, score.strict, score.block)
        for preset in load_bundled_presets().values()
        for name, score in preset.scores.items()
    }
    defaults |= {each.name: each.thresholds for each in load_built_in_categories().categories}
    thresholds = defaults | catalog.merge_thresholds(installed) | active
    policy = read_policy(file, thresholds)
    print_notes(*iter_warnings(policy, latest.get(policy.name), thresholds))
    return policy
