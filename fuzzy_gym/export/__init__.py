"""Any policy as one C99 header, a check of that header against Python, and ONNX."""

from fuzzy_gym.export.files import export_file, header_of_file
from fuzzy_gym.export.header import render_header
from fuzzy_gym.export.host import check_header

__all__ = ["check_header", "export_file", "header_of_file", "render_header"]
