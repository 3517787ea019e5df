import pytest
import torch

from tests.compression.teachers.helpers import ONE


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def saved(tmp_path):
    """Gives a module as it is ("live"), or the path of its export in some form."""

    def save(module, form, example=ONE, **options):
        module, path = module.eval(), tmp_path / f"policy.{form}"
        if form == "live":
            return module
        if form in ("onnx", "dynamo"):
            path = path.with_suffix(".onnx")
            torch.onnx.export(module, example, path, dynamo=form == "dynamo", **options)
        elif form == "pt2":
            torch.export.save(torch.export.export(module, example, **options), path)
        elif form == "traced":
            torch.jit.trace(module, example, strict=False).save(path)
        else:
            torch.jit.script(module).save(path)
        return path

    return save
