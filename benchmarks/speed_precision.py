"""bf16 against float32 for small models, whose casts may cost more than their products save."""

import torch

from ablate.training.device import best_device, configure_process
from benchmarks.speed_steps import PEERS, SHAPES, in_turns, ours, stepper


def main() -> None:
    configure_process(1)
    device = best_device()
    # A processor without bf16 instructions would take minutes over the second shape.
    shapes, single = (SHAPES[:2], "TF32") if device.type == "cuda" else (SHAPES[:1], "fp32")
    print(f"\n| Block | Shape | bf16, ms | {single}, ms |\n|---|---|--:|--:|")
    for block in PEERS:
        for shape in shapes:
            steps = [stepper(ours(shape, block), shape, device, dtype) for dtype in (torch.bfloat16, torch.float32)]
            print(
                f"| {block} | {shape.name} |", *(f"{1e3 * each:.1f} |" for each in in_turns(steps, device)), flush=True
            )
