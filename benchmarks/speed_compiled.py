"""A step of our attention model and of timm's Swin, each eager and compiled."""

import torch

from ablate.training.device import best_device, configure_process
from benchmarks.peers import timm_swin
from benchmarks.speed_steps import in_turns, ours, shapes_for, stepper


def main() -> None:
    configure_process(1)
    device = best_device()
    small, _, swin_t = shapes_for(device)
    print("\n| Shape | Ours, ms | Compiled | timm, ms | Compiled | timm eager over our best |\n|---" + "|--:" * 5 + "|")
    for shape in [small, swin_t] if device.type == "cuda" else [small]:  # a CPU compiles Swin-T for too long
        torch.compiler.reset()
        nets = [ours(shape, "attention"), torch.compile(ours(shape, "attention"), dynamic=False)]
        nets += [timm_swin(shape), torch.compile(timm_swin(shape), dynamic=False)]
        times = in_turns([stepper(net, shape, device) for net in nets], device)
        ratio = times[2] / min(times[:2])
        print(f"| {shape.name} |", *(f"{1e3 * each:.1f} |" for each in times), f"{ratio:.2f} |", flush=True)
