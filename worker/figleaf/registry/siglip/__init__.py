"""Installing SigLIP 2: its conversion to ONNX, which needs no torch, and its prompts' vectors."""
