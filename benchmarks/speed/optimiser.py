"""The default optimiser's time, beside the forward and backward pass and other optimisers.

    python -m benchmarks.speed.optimiser

On a GPU each is launched eagerly, so the times of small models are mostly the host's.
"""

from collections.abc import Callable
from functools import partial

import timm
import torch
import torch.nn.functional as F
from timm.optim import create_optimizer_v2
from torch import nn
from torch.utils.benchmark import Timer

import ablate
from ablate.training.device import best_device, configure_process, device_name, use_precision
from ablate.training.optim.scaled_muon import ScaledMuon

SIDE, CLASSES, SECONDS = 32, 10, 1.5
CIFAR_SWIN = {"embed_dim": 96, "depths": [2, 6, 4], "patch_size": 2, "window_size": 4, "mlp_ratio": 2}
MODELS: dict[str, tuple[Callable[[], nn.Module], int]] = {  # with their batch sizes
    "The default model": (partial(ablate.build_model, {}, SIDE, 3, CLASSES), 32),
    "CIFAR Swin": (partial(ablate.build_model, CIFAR_SWIN, SIDE, 3, CLASSES), 128),
    "ResNet-18": (partial(timm.create_model, "resnet18", num_classes=CLASSES), 128),
}
Work = Callable[[], object]


def torch_muon(net: nn.Module) -> Work:
    """It takes only matrices, so it gets flattened copies, and fused AdamW gets the rest."""
    matrices = []
    for parameter in net.parameters():
        if parameter.ndim > 1 and parameter.grad is not None:
            matrices.append(nn.Parameter(parameter.detach().flatten(1).clone()))
            matrices[-1].grad = parameter.grad.flatten(1)
    muon, rest = torch.optim.Muon(matrices), torch.optim.AdamW([p for p in net.parameters() if p.ndim < 2], fused=True)
    return lambda: (muon.step(), rest.step())


OPTIMISERS: dict[str, Callable[[nn.Module], Work]] = {
    "`scaled_muon`": lambda net: ScaledMuon(net, lr=1e-3, weight_decay=0.1, steps=1000).step,
    "In fp32": lambda net: ScaledMuon(net, lr=1e-3, weight_decay=0.1, steps=1000, full_precision=True).step,
    "`torch.optim.Muon`": torch_muon,
    "timm's Muon": lambda net: create_optimizer_v2(net, "muon", lr=1e-3, weight_decay=0.1).step,
    "Fused AdamW": lambda net: torch.optim.AdamW(net.parameters(), fused=True).step,
}


def milliseconds(work: Work) -> float:
    work()
    return 1e3 * float(Timer("work()", globals={"work": work}).blocked_autorange(min_run_time=SECONDS).median)


def times(net: nn.Module, batch_size: int, device: torch.device) -> list[float]:
    """Of the forward and backward pass, and of each optimiser's step on its gradients."""
    dtype = use_precision(device, "auto")
    images = torch.randn(batch_size, 3, SIDE, SIDE, device=device)
    labels = torch.randint(CLASSES, (batch_size,), device=device)

    def passes() -> None:
        net.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(net(images), labels)
        loss.backward()

    return [milliseconds(passes), *(milliseconds(make(net)) for make in OPTIMISERS.values())]


def main() -> None:
    configure_process(1)
    device = best_device()
    print(f"{device_name(device)}, one thread, torch {torch.__version__}: milliseconds a step\n")
    print("| Model | Batch | Forward and backward |", " | ".join(OPTIMISERS), "|")
    print("|---" + "|--:" * (2 + len(OPTIMISERS)) + "|")
    for name, (build, batch_size) in MODELS.items():
        torch.manual_seed(0)
        figures = times(build().to(device), batch_size, device)
        print(f"| {name} | {batch_size} |", " | ".join(f"{figure:.1f}" for figure in figures), "|", flush=True)


if __name__ == "__main__":
    main()
