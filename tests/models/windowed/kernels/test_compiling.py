"""Triton with a card's name and no card: the product's own launches compile, and nothing runs."""

import re
from collections import Counter
from contextlib import contextmanager
from itertools import product
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from ablate.models.windowed.kernels.choice import INTERPRETED, LARGEST_WINDOW
from ablate.models.windowed.kernels.fusing import WIDEST_NORM

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(INTERPRETED, reason="the interpreter compiles nothing")

from triton.backends.compiler import GPUTarget  # noqa: E402

from ablate.models.windowed.kernels.attention import window_attention  # noqa: E402
from ablate.models.windowed.kernels.gelu import biased_gelu  # noqa: E402
from ablate.models.windowed.kernels.layer_norm import add_and_norm  # noqa: E402
from ablate.models.windowed.kernels.spatial_mlp import spatial_mlp  # noqa: E402

# KiB for one program. Cards of sm_86 and sm_89 run what sm_80 does, with less than its 163.
SHARED_MEMORY = {75: 64, 80: 99, 90: 227}
HALF = {75: torch.float16, 80: torch.bfloat16, 90: torch.bfloat16}  # as `use_precision` picks


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@contextmanager
def compiling_for(capability):
    """Yields a list, which gets the compiled kernel of each launch."""
    card, compiled = object(), []  # Triton keeps its variants by card
    driver = SimpleNamespace(
        get_current_device=lambda: card,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def launcher(kernel, grid):
        return lambda *arguments, **named: compiled.append(kernel.run(*arguments, grid=grid, warmup=True, **named))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(triton.JITFunction, "__getitem__", launcher, create=True),
    ):
        yield compiled


def leaf(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, requires_grad=True)


def both_ways(*outputs):
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])


def attention(dtype, n, size, heads=1, batch=2, windows=1, biased=True):
    qkv, table = leaf(batch, windows * n, 3 * heads * size, dtype=dtype), torch.empty(windows, 2, n, dtype=torch.int32)
    both_ways(window_attention(qkv, leaf(heads, n, n) if biased else None, table, heads))


def mlp(dtype, n, size, heads=1, batch=2, windows=1):
    x, table = leaf(batch, windows * n, heads * size, dtype=dtype), torch.empty(windows, 2, n, dtype=torch.int32)
    both_ways(spatial_mlp(x, leaf(heads, n, n), leaf(heads, n), table))


def norm(stream, dtype, width, batch=2, tokens=3, adds=True, drops=True):
    branch, bias = (leaf(batch, tokens, width, dtype=dtype), leaf(width, dtype=dtype)) if adds else (None, None)
    x, kept = leaf(batch, tokens, width, dtype=stream), torch.empty(batch, dtype=stream) if adds and drops else None
    both_ways(*add_and_norm(x, branch, kept, bias, leaf(width), leaf(width), 1.0, 1e-5, dtype))


def gelu(dtype, width, batch=2, tokens=3):
    both_ways(biased_gelu(leaf(batch, tokens, width, dtype=dtype), leaf(width, dtype=dtype)))


def assert_fit(compiled, capability):
    for kernel in compiled:
        assert kernel.asm["cubin"] and f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert not re.search(r"\b(atom|red)\.|tf32", kernel.asm["ptx"]), f"{kernel.name} has an atomic, or uses TF32"


@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_every_kernel_compiles(capability):
    with compiling_for(capability) as compiled:
        attention(HALF[capability], 16, 8)
        mlp(HALF[capability], 16, 8)
        norm(torch.float32, HALF[capability], 24)
        gelu(HALF[capability], 96)
    assert len(compiled) == 8
    assert_fit(compiled, capability)


@pytest.mark.slow
@pytest.mark.parametrize("half", [True, False], ids=["half", "float32"])
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_the_largest_shapes_fit_in_shared_memory(capability, half):
    dtype = HALF[capability] if half else torch.float32
    with compiling_for(capability) as compiled:
        for size in (32, 64, 768):  # the widest tiles without and with tensor cores, and a head in parts
            attention(dtype, LARGEST_WINDOW, size)
            mlp(dtype, LARGEST_WINDOW, size)
        norm(torch.float32, dtype, WIDEST_NORM)
        norm(dtype, torch.float32, 96, adds=False)  # after the stem, under autocast
        gelu(dtype, 4 * WIDEST_NORM)
    assert len(compiled) == 18
    assert_fit(compiled, capability)


@contextmanager
def variants():
    """Yields a set, which gets Triton's own key for each variant that it would compile."""
    keys = set()

    def note(*, key, fn, **_):
        keys.add((fn.name, key))
        return True  # as if it were compiled

    with compiling_for(90), mock.patch.object(triton.knobs.runtime, "jit_cache_hook", note):
        yield keys


def test_the_batch_and_all_sizes_within_a_tile_share_one_variant_each_way():
    with variants() as keys:
        for batch, many, n, on in product((1, 3, 16), (1, 2, 16), (1, 9, 16), (True, False)):
            attention(torch.bfloat16, n, 8 if on else 16, many, batch, many, biased=on)
            mlp(torch.bfloat16, n, 8 if on else 16, many, batch, many)
            norm(torch.float32, torch.bfloat16, 8 if on else 32, batch, n, adds=on, drops=many > 1)
            gelu(torch.bfloat16, 8 * many, batch, n)
    assert len(keys) == 8


def test_a_search_over_many_widths_compiles_few_variants():
    with variants() as keys:
        for width, heads, side in product(range(16, 200, 8), (1, 2), (2, 3, 4)):
            attention(torch.bfloat16, side**2, width // heads, heads)
            mlp(torch.bfloat16, side**2, width // heads, heads)
            norm(torch.bfloat16, torch.bfloat16, width)
            gelu(torch.bfloat16, side * width)
    # Each way: three tiles of a head and a head in parts, at two alignments; four tiles of a norm's row; one GELU.
    assert Counter(name for name, _ in keys) == {
        "_attention": 16,
        "_spatial_mlp": 16,
        "_forward": 4,
        "_backward": 4,
        "_gelu": 2,
    }
