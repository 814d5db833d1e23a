import json
import shutil

import numpy as np
import pytest

from figleaf.core.errors import FigleafError
from figleaf.detectors.models import CARD, MANIFEST, ModelSet
from figleaf.registry import catalog, changes, directories, packing
from figleaf.settings import load_settings

SKIN, CLASSIFIER = ModelSet.load_bundled().members
LEVELS = {"review": 0.5, "strict": 0.2, "block": None}


@pytest.fixture
def copy_bundled(tmp_path):
    def copy_model(model, **overrides):
        directory = shutil.copytree(model.directory, tmp_path / model.kind, dirs_exist_ok=True)
        manifest = json.loads((directory / MANIFEST).read_text()) | {"name": "own"} | overrides
        (directory / MANIFEST).write_text(json.dumps(manifest))
        return directory

    return copy_model


def add_directory(directory):
    return changes.add_model(load_settings(), packing.pack_trained_model(directory))


def test_trained_model_replaces_the_bundled_one_until_that_is_reactivated(copy_bundled):
    add_directory(copy_bundled(SKIN, name="my-skin"))
    add_directory(copy_bundled(CLASSIFIER))
    members = catalog.load_active_models(load_settings()).members
    assert [model.name for model in members] == ["my-skin", "own"]
    changes.use_models(load_settings(), [SKIN.name])
    members = catalog.load_active_models(load_settings()).members
    assert [model.name for model in members] == [SKIN.name, "own"]


def test_classifier_fitted_on_another_skin_model_causes_a_warning(copy_bundled):
    skin_id = f"my-skin@{SKIN.version}"
    change = add_directory(copy_bundled(CLASSIFIER, skin=skin_id))
    warning = catalog.list_warnings(change.after)[0]
    assert f"fitted on the skin model {skin_id}, but {SKIN.id} is active" in warning
    matching = add_directory(copy_bundled(SKIN, name="my-skin"))
    assert not any("fitted on" in warning for warning in catalog.list_warnings(matching.after))


def test_directory_is_loaded_without_being_installed(copy_bundled):
    directory = copy_bundled(CLASSIFIER)
    named = catalog.load_named_models(load_settings(), directory)
    assert [model.directory for model in named.members] == [SKIN.directory, directory]
    assert catalog.list_installed(load_settings()) == []


def test_path_without_a_model_is_rejected_but_does_not_shadow_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("images", "skin", "bundled"):
        (tmp_path / name).mkdir()
    (tmp_path / "custom.onnx").touch()
    for name in ("images", "custom.onnx"):
        with pytest.raises(FigleafError, match=f"{name} is not a directory with a model.json"):
            catalog.load_named_models(load_settings(), name)
    for name in ("skin", "bundled"):
        assert catalog.load_named_models(load_settings(), name).skin == SKIN


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"name": "../../outside"}, "name: "),
        ({"name": "own\n"}, "name: "),
        ({"version": "1/../.."}, "version: "),
        ({"skin": "\x1b[2J"}, "skin: "),
        ({"kind": "network"}, "with --preset"),
        ({"kind": "parts"}, "train classifier --parts"),
        ({"name": "Bundled"}, "is reserved for the bundled models"),
        ({"name": CLASSIFIER.name}, "already the id"),
        ({"members": []}, "members: "),
        ({"thresholds": {}}, "a classifier needs them"),
        ({"thresholds": {"sexual": LEVELS}}, "only a network"),
        ({"thresholds": {"other": LEVELS}}, "should score|does not run"),
        ({"thresholds": {"bare_skin": LEVELS | {"review": float("nan")}}}, "bare_skin.review"),
        ({"thresholds": {"bare_skin": LEVELS | {"review": "0.5"}}}, "bare_skin.review"),
    ],
)
def test_invalid_manifest_is_rejected_with_its_cause(copy_bundled, overrides, cause):
    with pytest.raises(FigleafError, match=cause):
        add_directory(copy_bundled(CLASSIFIER, **overrides))
    assert catalog.list_installed(load_settings()) == []


def test_different_files_under_an_installed_id_are_rejected(copy_bundled):
    directory = copy_bundled(CLASSIFIER)
    add_directory(directory)
    (directory / CARD).write_text("A new card alone changes no verdict.")
    add_directory(directory)
    with pytest.raises(FigleafError, match='another "version"'):
        add_directory(copy_bundled(CLASSIFIER, thresholds={"bare_skin": LEVELS}))


@pytest.mark.parametrize("model", [SKIN, CLASSIFIER], ids=["skin", "classifier"])
def test_invalid_weights_are_rejected(copy_bundled, model):
    directory = copy_bundled(model)
    np.savez(directory / directories.WEIGHTS, other=np.zeros(3))
    with pytest.raises(FigleafError, match="does not run"):
        add_directory(directory)
    (directory / directories.WEIGHTS).write_text("not a zip")
    with pytest.raises(FigleafError, match="damaged"):
        add_directory(directory)


def test_weights_that_unpack_past_the_limit_are_rejected(copy_bundled, monkeypatch):
    directory = copy_bundled(SKIN)
    np.savez_compressed(directory / directories.WEIGHTS, zeros=np.zeros(10**6))
    monkeypatch.setattr(directories, "MAX_WEIGHTS_BYTES", 10**6)
    with pytest.raises(FigleafError, match="unpacks to more than"):
        add_directory(directory)


def test_nothing_but_the_models_own_files_is_read(copy_bundled, tmp_path):
    directory = copy_bundled(SKIN)
    (directory / "notes.txt").write_text("private")
    assert set(directories.read_model_files(directory)) <= {MANIFEST, directories.WEIGHTS, CARD}
    (tmp_path / "private").write_text("private")
    (directory / CARD).unlink(missing_ok=True)
    (directory / CARD).symlink_to(tmp_path / "private")
    with pytest.raises(FigleafError, match="leads out of"):
        directories.read_model_files(directory)
