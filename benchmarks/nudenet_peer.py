"""Run by NudeNet's own Python: for each directory named on its input, prints its CPU seconds."""

import sys
import time
from pathlib import Path

import cv2
import nudenet
import onnxruntime

cv2.setNumThreads(1)
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
detector = nudenet.NudeDetector()
model = Path(nudenet.__file__).with_name("320n.onnx")
detector.onnx_session = onnxruntime.InferenceSession(model, options)

for line in sys.stdin:
    image_files = [path.read_bytes() for path in sorted(Path(line.strip()).iterdir())]
    start = time.process_time()
    for image_file in image_files:
        detector.detect(image_file)
    print(time.process_time() - start, flush=True)
