"""One training step (forward, backward and fused AdamW), ours and the peer's in turns."""

import time
from collections.abc import Callable
from dataclasses import replace
from statistics import geometric_mean, median

import torch
import torch.nn.functional as F
from torch import nn

import ablate
from ablate.models.windowed.backbone import Backbone
from ablate.training.casting import CastTogether
from ablate.training.device import best_device, configure_process, device_name, use_precision
from benchmarks.speed.peers import Shape, conv_swin_mlp, timm_swin

SHAPES = [
    Shape("32 px, patch 4, width 32, depths 2,2", 32, 4, 32, (2, 2), (2, 4), 4, 64),
    Shape("32 px, patch 2, width 48, depths 2,2,2", 32, 2, 48, (2, 2, 2), (3, 6, 12), 4, 64),
    Shape("Swin-T, 224 px", 224, 4, 96, (2, 2, 6, 2), (3, 6, 12, 24), 7, 4, classes=1000),
]
PEERS = {"attention": ("timm's Swin", timm_swin), "spatial_mlp": ("Conv1d form", conv_swin_mlp)}
SECONDS, LEAST_ROUNDS = 5, 9
Step = Callable[[], object]


def ours(shape: Shape, block: str) -> nn.Module:
    return ablate.build_model(shape.section(block), shape.image_size, shape.channels, shape.classes)


def shapes_for(device: torch.device) -> list[Shape]:
    return [*SHAPES[:2], replace(SHAPES[2], batch_size=128)] if device.type == "cuda" else SHAPES


def stepper(net: nn.Module, shape: Shape, device: torch.device) -> Step:
    """Eager, in a trial's precision."""
    dtype, optimizer = use_precision(device, "auto"), torch.optim.AdamW(net.to(device).parameters(), 1e-4, fused=True)
    images = torch.randn(shape.batch_size, shape.channels, shape.image_size, shape.image_size, device=device)
    labels = torch.randint(shape.classes, (shape.batch_size,), device=device)
    # As a trial calls ours, when it is not compiled.
    together = CastTogether(net) if isinstance(net, Backbone) and dtype != torch.float32 else None

    def step() -> None:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(together(images, dtype) if together else net(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds(step: Step, device: torch.device) -> float:
    calls = 10 if device.type == "cuda" else 1  # a GPU overlaps one step with the launch of the next
    started = time.perf_counter()
    for _ in range(calls):
        step()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - started) / calls


def in_turns(steps: list[Step], device: torch.device) -> list[float]:
    """Each one's median, with turns so that a drift in the machine's speed hits all alike."""
    for step in steps * 2:
        seconds(step, device)
    rounds, deadline = [], time.monotonic() + SECONDS
    while len(rounds) < LEAST_ROUNDS or time.monotonic() < deadline:
        rounds.append([seconds(step, device) for step in steps])
    return [median(times) for times in zip(*rounds, strict=True)]


def peak(device: torch.device) -> float:
    """Multiply-accumulates a second in a large matrix product."""
    side = 8192 if device.type == "cuda" else 1536
    matrix = torch.randn(side, side, device=device, dtype=use_precision(device, "auto"))
    return side**3 / min(seconds(lambda: matrix @ matrix, device) for _ in range(10))


def main() -> None:
    configure_process(1)  # for the peers too
    device = best_device()
    top = peak(device)
    print(f"{device_name(device)}, one thread: peak {top / 1e9:,.0f} G multiply-accumulates a second\n")
    print("| Block | Shape | Batch | Ours, ms | Peer, ms | Ratio | Our share of peak | Peer's |\n" + "|---" * 8 + "|")
    for block, (peer_name, peer) in PEERS.items():
        ratios = []
        for shape in shapes_for(device):
            mine, theirs = in_turns([stepper(net, shape, device) for net in (ours(shape, block), peer(shape))], device)
            flops = ablate.measure(shape.section(block), shape.image_size, shape.channels, shape.classes).flops
            ideal = 3 * flops * shape.batch_size / top  # the backward pass takes two products for each one forward
            ratios.append(theirs / mine)
            figures = (
                f"{1e3 * mine:.1f} | {1e3 * theirs:.1f} | {ratios[-1]:.2f} | {ideal / mine:.0%} | {ideal / theirs:.0%}"
            )
            print(f"| {block} | {shape.name} | {shape.batch_size} | {figures} |", flush=True)
        print(f"| {block} | geometric mean, against {peer_name} | | | | **{geometric_mean(ratios):.2f}** | | |")
