import shutil
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest

from figleaf.core.errors import FigleafError, UnavailableError
from figleaf.core.manifest import MODELS_DIRECTORY
from figleaf.database import models
from figleaf.detectors.models import ModelSet
from figleaf.detectors.onnx_classifier.preset import GRAPH
from figleaf.registry import cache, changes, packing
from figleaf.registry import catalog as catalog
from figleaf.settings import Settings, load_settings
from tests.registry.networks import build_graph, build_preset, build_score_preset, install_network
from tests.storage.test_blobs import use_s3

BUNDLED = tuple(model.id for model in ModelSet.load_bundled().members)
RETRAINED = build_graph(weights=np.eye(3) / 30)


def get_added_ids(database):
    return catalog.get_active_ids(database)[len(BUNDLED) :]


def get_graph_key(settings):
    return cache.get_blob_key(catalog.list_installed(settings)[0].files[GRAPH])


@pytest.fixture
def settings(home):
    return load_settings()


def test_with_nothing_installed_the_bundled_stack_is_active_and_no_file_is_made(settings, home):
    assert catalog.load_active_models(settings) == ModelSet.load_bundled()
    assert list(home.iterdir()) == []


def test_an_added_network_joins_the_bundled_stack(database):
    added = install_network()
    members = catalog.load_active_models(load_settings(), database).members
    assert (
        tuple(model.id for model in members)
        == catalog.get_active_ids(database)
        == (*BUNDLED, added)
    )


def test_a_model_replaces_only_those_that_offer_one_of_its_scores(database):
    install_network()
    weapons = install_network(preset=build_score_preset("weapons", "weapon"))
    second = install_network(preset=build_score_preset("second", "sexual"))
    assert get_added_ids(database) == (second, weapons)


def test_use_switches_to_the_bundled_stack_and_back(database):
    both, weapons = (
        install_network(),
        install_network(preset=build_score_preset("weapons", "weapon")),
    )
    changes.use_models(load_settings(), ["bundled"])
    assert catalog.get_active_ids(database) == BUNDLED
    changes.use_models(load_settings(), ["Weapons", both])
    assert get_added_ids(database) == (both, weapons)
    changes.use_models(load_settings(), ["weapons", "bundled"])
    assert get_added_ids(database) == (weapons,)


def test_name_resolves_to_the_newest_version(database):
    first, second = install_network(), install_network(RETRAINED)
    changes.use_models(load_settings(), [first])
    assert get_added_ids(database) == (first,)
    changes.use_models(load_settings(), ["image-safety-xs"])
    assert get_added_ids(database) == (second,)


def test_new_thresholds_give_a_new_id_and_the_same_model_does_not():
    assert (
        install_network()
        == install_network()
        != install_network(preset=build_score_preset("image-safety-xs", "sexual"))
    )


def test_concurrent_changes_leave_one_model_per_score(database):
    packed = [
        packing.pack_network(build_graph(), build_score_preset(f"n{n}", "sexual"))[0]
        for n in range(6)
    ]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda files: changes.add_model(load_settings(), files), packed))
    assert len(catalog.list_installed(load_settings())) == 6
    assert len(get_added_ids(database)) == 1


def test_conflicting_or_unknown_names_change_nothing(settings):
    first, second = install_network(), install_network(RETRAINED)
    before = catalog.list_installed(settings)
    with pytest.raises(FigleafError, match="conflicts with"):
        changes.use_models(settings, [second, first])
    with pytest.raises(FigleafError, match=f"no model 'nope' is installed.*{first}"):
        changes.use_models(settings, ["bundled", "nope"])
    assert catalog.list_installed(settings) == before


def test_failure_in_the_last_step_rolls_back_the_addition(database, monkeypatch):
    first = install_network()

    def raise_unavailable(*_):
        raise UnavailableError("the database is unavailable")

    monkeypatch.setattr(models, "set_active_models", raise_unavailable)
    for content in (RETRAINED, build_graph()):
        with pytest.raises(UnavailableError):
            install_network(content)
    assert [(entry.id, entry.is_active) for entry in catalog.list_installed(load_settings())] == [
        (first, True)
    ]


@pytest.mark.parametrize(
    ("database", "storage"), [("sqlite", "directory"), ("postgresql", "s3")], indirect=["database"]
)
def test_another_host_fetches_the_files_from_the_shared_storage(
    database, storage, tmp_path, monkeypatch, request
):
    monkeypatch.setenv("FIGLEAF_STORAGE_URL", str(tmp_path / "shared"))
    if storage == "s3":
        use_s3(monkeypatch, request.getfixturevalue("s3").variables)
    added = install_network()
    (network,) = catalog.load_active_models(Settings(home=tmp_path / "other"), database).networks
    assert network.id == added
    assert network.directory.is_relative_to(tmp_path / "other")
    assert (network.directory / GRAPH).read_bytes() == build_graph()


def test_a_damaged_local_copy_is_fetched_again(settings):
    install_network()
    copy = catalog.load_active_models(settings).networks[0].directory / GRAPH
    copy.write_bytes(RETRAINED)
    catalog.load_active_models(settings)
    assert copy.read_bytes() == build_graph()


def test_a_set_whose_file_is_lost_or_damaged_does_not_load_until_added_again(settings, blobs):
    install_network()
    blobs.put(get_graph_key(settings), BytesIO(RETRAINED))
    with pytest.raises(FigleafError, match="damaged in the storage"):
        catalog.load_active_models(settings)
    blobs.delete([get_graph_key(settings)])
    with pytest.raises(FigleafError, match="FIGLEAF_STORAGE_URL"):
        catalog.load_active_models(settings)
    install_network()
    assert len(catalog.load_active_models(settings).networks) == 1


def test_a_model_that_other_hosts_could_not_fetch_is_not_made_active(settings, blobs):
    added = install_network()
    catalog.load_active_models(settings)  # this host now has a good copy
    changes.use_models(settings, ["bundled"])
    blobs.delete([get_graph_key(settings)])
    with pytest.raises(FigleafError, match="not in the storage"):
        changes.use_models(settings, [added])
    assert catalog.load_active_models(settings) == ModelSet.load_bundled()


def test_removing_deletes_only_the_files_that_no_other_model_needs(database, blobs, home):
    settings, first = load_settings(), install_network()
    directory = catalog.load_active_models(settings).networks[0].directory
    second = install_network(preset=build_preset(name="twin"))
    changes.remove_model(settings, first)
    assert not directory.exists()
    shutil.rmtree(home / MODELS_DIRECTORY)
    assert catalog.load_active_models(settings).networks[0].id == second
    changes.use_models(settings, ["bundled"])
    changes.remove_model(settings, "twin")
    assert catalog.list_installed(settings) == list(blobs.list(MODELS_DIRECTORY)) == []


def test_an_active_bundled_or_ambiguous_model_is_not_removed(settings):
    first, second = install_network(), install_network(RETRAINED)
    for name, cause in {
        second: "is active.*figleaf models use bundled",
        BUNDLED[0]: "is bundled",
        "image-safety-xs": f"name one of {first}, {second}",
    }.items():
        with pytest.raises(FigleafError, match=cause):
            changes.remove_model(settings, name)
    assert len(catalog.list_installed(settings)) == 2


def test_named_model_is_loaded_without_being_activated(settings):
    first, second = install_network(), install_network(RETRAINED)
    assert catalog.load_named_models(settings, first).networks[0].id == first
    assert catalog.load_named_models(settings, "bundled") == ModelSet.load_bundled()
    assert catalog.load_active_models(settings).networks[0].id == second
