"""Exact comparison of what was sent with what arrived."""

import sys

import numpy as np


def assert_same(got, sent):
    """Types, dtypes, shapes, devices and every bit of data agree, at any depth."""
    assert type(got) is type(sent)
    torch = sys.modules.get("torch")
    if isinstance(sent, dict):
        assert list(got) == list(sent)
        assert_same(list(got.values()), list(sent.values()))
    elif isinstance(sent, list | tuple):
        for got_item, sent_item in zip(got, sent, strict=True):
            assert_same(got_item, sent_item)
    elif isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        if sent.dtype.hasobject or sent.dtype.names:  # Pointers and padding may differ.
            assert repr(got.tolist()) == repr(sent.tolist())
        else:
            assert got.tobytes() == sent.tobytes()
    elif torch and isinstance(sent, torch.Tensor):
        assert (got.dtype, got.shape, got.device) == (sent.dtype, sent.shape, sent.device)
        assert got.requires_grad == sent.requires_grad
        assert torch.equal(_bits(torch, got), _bits(torch, sent))
    else:
        assert got == sent


def _bits(torch, tensor):
    """The tensor as integers on the host: many dtypes have no comparison of their own."""
    tensor = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(integers[tensor.element_size()]).cpu()
