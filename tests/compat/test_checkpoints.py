"""Checkpoints in torch's legacy format, under `weights_only`."""

import io
import pickle
from fractions import Fraction

import pytest
import torch

from pointserve.compat import checkpoints


@pytest.fixture(autouse=True)
def patch_torch_load(monkeypatch):
    monkeypatch.setattr(torch, "load", torch.load)
    safe_globals = torch.serialization.get_safe_globals()
    checkpoints._patch_torch.__wrapped__()
    yield
    torch.serialization.clear_safe_globals()
    torch.serialization.add_safe_globals(safe_globals)


def save_legacy(value):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=False)
    return file.getvalue()


def test_tensors_keep_their_values_views_and_metadata(tmp_path):
    # With 100 layers, the pickle's memo indices exceed one byte.
    state = torch.nn.Sequential(*(torch.nn.BatchNorm1d(2) for _ in range(100))).state_dict()
    base = torch.arange(12.0).view(3, 4)
    dtypes = torch.bool, torch.uint8, torch.half, torch.bfloat16, torch.int32, torch.double
    expected = [state, base, base.T[1:], base[:0].clone(), [base.to(dtype) for dtype in dtypes]]
    (path := tmp_path / "checkpoint.pth").write_bytes(save_legacy(expected))
    actual = torch.load(path, map_location="cpu", weights_only=True)
    torch.testing.assert_close(actual, expected, check_stride=True)
    assert actual[0]._metadata == state._metadata
    assert actual[1].untyped_storage() is actual[2].untyped_storage()


@pytest.mark.parametrize(
    ("value", "message"), [(Fraction(1, 2), "fractions.Fraction"), (torch.nn.ReLU(), "module")]
)
def test_other_objects_are_still_refused(value, message):
    with pytest.raises(pickle.UnpicklingError, match=message):
        torch.load(io.BytesIO(save_legacy(value)), weights_only=True)


def test_a_truncated_file_is_refused():
    with pytest.raises((EOFError, RuntimeError), match="expected"):
        torch.load(io.BytesIO(save_legacy(torch.ones(9))[:-4]), weights_only=True)
