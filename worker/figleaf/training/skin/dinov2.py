"""DINOv2-small (Oquab et al., 2023), whose patch features are the input of the teacher.

Only `figleaf train bundled` runs it, so plain NumPy is fast enough.
"""

import math
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from figleaf.core.errors import FigleafError
from figleaf.media.pixels import Floats, Rgb
from figleaf.registry import hub

REPO, REVISION = "facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056"
PATCH_COUNT = 300  # about, whatever the aspect ratio
HEAD_COUNT = 6
OUTPUT_LAYERS = (3, 7, 11)  # the early ones locate edges within a patch
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

type Tokens = NDArray[np.float16]  # (rows, columns, len(OUTPUT_LAYERS), width)


def download_checkpoint() -> Path:
    """Return the path of the weights (88 MB) in the hub's cache, downloading them if needed."""
    hub.configure_client()
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(REPO, "model.safetensors", revision=REVISION))
    except Exception as error:  # from the hub's client, httpx, Xet or the disk
        raise FigleafError(f"cannot download {REPO}: {hub.describe_error(error)}") from error


class Encoder:
    def __init__(self, checkpoint: Path) -> None:
        self._tensors: dict[str, Floats] = load_file(checkpoint)

    def compute_tokens(self, pixels: Rgb) -> Tokens:
        """Return the normalized features of each patch of `pixels`, after OUTPUT_LAYERS."""
        rows = max(round(math.sqrt(PATCH_COUNT * pixels.shape[0] / pixels.shape[1])), 2)
        columns = max(round(PATCH_COUNT / rows), 2)
        tokens, outputs = self._embed_patches(pixels, rows, columns), []
        for index in range(OUTPUT_LAYERS[-1] + 1):
            tokens = self._apply_layer(tokens, f"encoder.layer.{index}")
            if index in OUTPUT_LAYERS:
                outputs.append(self._apply_norm(tokens[1:], "layernorm").reshape(rows, columns, -1))
        return np.stack(outputs, axis=2).astype(np.float16)

    def _embed_patches(self, pixels: Rgb, rows: int, columns: int) -> Floats:
        """Return the class token, then a token for each of `rows` × `columns` patches."""
        projection = "embeddings.patch_embeddings.projection"
        side = self._tensors[f"{projection}.weight"].shape[-1]
        method = cv2.INTER_AREA if pixels.shape[1] > columns * side else cv2.INTER_CUBIC
        resized = cv2.resize(pixels, (columns * side, rows * side), interpolation=method)
        values = ((resized / 255 - MEAN) / STD).astype(np.float32)
        patches = values.reshape(rows, side, columns, side, 3).transpose(0, 2, 4, 1, 3)
        tokens = self._apply_linear(patches.reshape(rows * columns, -1), projection)

        positions = self._tensors["embeddings.position_embeddings"][0]
        grid_side = math.isqrt(len(positions) - 1)
        planes = positions[1:].T.reshape(-1, grid_side, grid_side)
        scaled = [cv2.resize(x, (columns, rows), interpolation=cv2.INTER_CUBIC) for x in planes]
        tokens += np.reshape(scaled, (len(planes), -1)).T
        return np.vstack([self._tensors["embeddings.cls_token"][0] + positions[0], tokens])

    def _apply_layer(self, tokens: Floats, name: str) -> Floats:
        normed = self._apply_norm(tokens, f"{name}.norm1")
        query, key, value = (
            self._apply_linear(normed, f"{name}.attention.attention.{part}")
            .reshape(len(tokens), HEAD_COUNT, -1)
            .swapaxes(0, 1)
            for part in ("query", "key", "value")
        )
        logits = query / np.float32(math.sqrt(query.shape[-1])) @ key.swapaxes(1, 2)
        odds = np.exp(logits - logits.max(axis=2, keepdims=True))
        heads = np.asarray(odds @ value / odds.sum(axis=2, keepdims=True), np.float32)
        mixed = heads.swapaxes(0, 1).reshape(tokens.shape)
        update = self._apply_linear(mixed, f"{name}.attention.output.dense")
        tokens = tokens + update * self._tensors[f"{name}.layer_scale1.lambda1"]

        hidden = self._apply_linear(self._apply_norm(tokens, f"{name}.norm2"), f"{name}.mlp.fc1")
        hidden *= 0.5 + 0.5 * np.tanh(hidden * (0.7978846 + 0.0356774 * hidden * hidden))  # GELU
        update = self._apply_linear(hidden, f"{name}.mlp.fc2")
        return tokens + update * self._tensors[f"{name}.layer_scale2.lambda1"]

    def _apply_linear(self, tokens: Floats, name: str) -> Floats:
        weights = self._tensors[f"{name}.weight"]
        return tokens @ weights.reshape(len(weights), -1).T + self._tensors[f"{name}.bias"]

    def _apply_norm(self, tokens: Floats, name: str) -> Floats:
        centred = tokens - tokens.mean(axis=1, keepdims=True)
        scaled: Floats = centred / np.sqrt(np.square(centred).mean(axis=1, keepdims=True) + 1e-6)
        return scaled * self._tensors[f"{name}.weight"] + self._tensors[f"{name}.bias"]
