"""Run by a Python that has torch and transformers, on the checkpoint in the directory `argv[1]`.

Each input line is a JSON request with `images` (paths) or `prompts`. Each output line has their
unit vectors, and the CPU seconds from the files' bytes to those vectors.
"""

import io
import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModel, AutoProcessor

torch.set_num_threads(1)
model = AutoModel.from_pretrained(sys.argv[1]).eval()
processor = AutoProcessor.from_pretrained(sys.argv[1])


def encode_image(image_file):
    image = Image.open(io.BytesIO(image_file)).convert("RGB")
    return model.vision_model(**processor(images=image, return_tensors="pt")).pooler_output


def encode_prompt(text):
    inputs = processor(text=text, padding="max_length", max_length=64, return_tensors="pt")
    return model.text_model(input_ids=inputs["input_ids"]).pooler_output


for request in map(json.loads, sys.stdin):
    image_files = [Path(path).read_bytes() for path in request.get("images", [])]
    start = time.process_time()
    with torch.inference_mode():
        rows = [*map(encode_image, image_files), *map(encode_prompt, request.get("prompts", []))]
    seconds = time.process_time() - start
    vectors = torch.nn.functional.normalize(torch.cat(rows)).tolist()
    print(json.dumps({"vectors": vectors, "seconds": seconds}), flush=True)
