"""Inference with a trained network: prediction, scene detection and ONNX export."""
