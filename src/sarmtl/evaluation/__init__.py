"""Metrics, the robustness audit and classical baselines. This package writes no files."""
