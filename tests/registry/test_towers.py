"""The graphs of a tiny checkpoint: token merging and reduced precision keep the embedding."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image

from figleaf.detectors.embedding.detector import ImageEncoder
from figleaf.detectors.onnx_classifier.sessions import create_session
from figleaf.registry.siglip import merging, towers
from figleaf.registry.siglip.builder import GraphBuilder
from tests.media.images import create_texture
from tests.registry.embeddings import HEAD_COUNT, MERGES, create_tensors


def encode_image(tensors, image, merges, precision="float32"):
    graph = towers.build_image_tower(tensors.__getitem__, HEAD_COUNT, merges, precision)
    return ImageEncoder(graph.SerializeToString()).encode(image)


@pytest.mark.parametrize("merges", [MERGES, (1, 0), (150, 30)])
def test_merging_identical_tokens_changes_nothing(merges, monkeypatch):
    monkeypatch.setattr(merging, "SELF_ATTENTION_DISCOUNT", 0)  # it assumes that patches differ
    tensors = create_tensors()
    tensors["vision_model.embeddings.position_embedding.weight"] *= 0
    image = Image.new("RGB", (224, 224), "navy")
    image.paste("orange", (0, 0, 64, 48))
    image.paste("white", (160, 96, 176, 112))  # one patch, which must not be merged
    expected = encode_image(tensors, image, (0, 0))
    np.testing.assert_allclose(encode_image(tensors, image, merges), expected, atol=1e-4)
    assert encode_image(tensors, Image.new("RGB", (224, 224), "navy"), merges) @ expected < 0.999


def test_merging_all_tokens_is_rejected():
    with pytest.raises(ValueError, match="196 of 196"):
        encode_image(create_tensors(), create_texture(), (196, 0))


def test_registers_survive_repeated_merging():
    tokens = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)
    tokens[7] = tokens[6]  # the cheapest pair to merge, were neither a register
    graph = GraphBuilder(helper.make_tensor_value_info("tokens", TensorProto.FLOAT, [12, 8]))
    merger, output = merging.TokenMerger(graph, 12, [3, 7]), "tokens"
    for token_count, removed_count in ((12, 5), (7, 4)):
        attention = graph.add("Softmax", np.zeros((1, token_count, token_count), np.float32))
        output = merger.merge(output, [output], attention, removed_count)
    model = graph.finish(helper.make_tensor_value_info(output, TensorProto.FLOAT, [3, 8]))
    (merged,) = create_session(model.SerializeToString()).run(None, {"tokens": tokens})
    np.testing.assert_allclose(merged[:2], tokens[[3, 7]], rtol=1e-5)


def test_int8_patch_embedding_does_not_saturate_on_white():
    tensors, name = create_tensors(), "vision_model.embeddings.patch_embedding.weight"
    tensors[name] = np.sign(tensors[name][:, :1, :1, :1]) * (1 + tensors[name]) / 768
    image = Image.new("RGB", (224, 224), "white")
    exact, quantised = (encode_image(tensors, image, (0, 0), x) for x in ("float32", "int8"))
    assert exact @ quantised > 0.995


def test_int8_image_tower_agrees_with_float32():
    exact, quantised = (
        encode_image(create_tensors(), create_texture(), (0, 0), precision)
        for precision in ("float32", "int8")
    )
    assert np.linalg.norm(quantised) == pytest.approx(1) and exact @ quantised > 0.995


def test_float16_text_tower_agrees_with_float32():
    def encode_tokens(precision):
        graph = towers.build_text_tower(create_tensors().__getitem__, HEAD_COUNT, 2, precision)
        return create_session(graph.SerializeToString()).run(None, {"tokens": np.arange(64)})[0][0]

    assert encode_tokens("float32") @ encode_tokens("float16") > 0.999
