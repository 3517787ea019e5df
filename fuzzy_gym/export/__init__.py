"""Exporting a policy as a C99 header or an ONNX model, and checking a header against Python."""

from fuzzy_gym.export.files import export_file, header_of_file
from fuzzy_gym.export.header import render_header
from fuzzy_gym.export.host import check_header

__all__ = ["check_header", "export_file", "header_of_file", "render_header"]
