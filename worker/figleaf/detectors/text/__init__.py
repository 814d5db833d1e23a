"""The detectors of text and QR codes."""
