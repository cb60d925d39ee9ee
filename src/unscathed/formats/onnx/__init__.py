"""Quantised ONNX files (QDQ, QOperator and QONNX), read as integer graphs."""
