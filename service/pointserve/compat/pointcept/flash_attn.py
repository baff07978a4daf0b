"""Replaces `flash_attn` in a model whose own import of it failed.

It is not registered as a module, since other libraries would then select FlashAttention.
"""

import sys
from itertools import groupby
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

KNOWN_DIFFERENCES = {
    "enable_flash=True": (
        "Without `flash_attn`, PTv3 and LitePT use torch's `scaled_dot_product_attention` on the "
        "same patches. On a CPU it computes in float32."
    ),
}


def patch_module(module: ModuleType) -> None:
    if module.flash_attn is None:
        vars(module)["flash_attn"] = sys.modules[__name__]


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
) -> Tensor:
    """Return the self-attention [N,H,D] of `qkv` [N,3,H,D] between the offsets `cu_seqlens`."""
    # Consecutive sequences of one length form a batch.
    batch_shapes = [
        (len(list(sequences)), length)
        for length, sequences in groupby(cu_seqlens.diff().tolist())
        if length
    ]
    # Most CPUs have no half-precision arithmetic.
    rows = qkv.float() if qkv.is_cpu else qkv
    batches = torch.split(rows, [count * length for count, length in batch_shapes])
    outputs = []
    for batch, shape in zip(batches, batch_shapes, strict=True):
        query, key, value = torch.unflatten(batch, 0, shape).permute(2, 0, 3, 1, 4)
        output = scaled_dot_product_attention(
            query, key, value, dropout_p=dropout_p, scale=softmax_scale
        )
        outputs.append(output.transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).to(qkv.dtype)
