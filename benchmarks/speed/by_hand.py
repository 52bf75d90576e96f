"""The pipeline that a researcher would build by hand: timm's Swin, a per-image DataLoader and OptunaSearch."""

import json
import sys
import tempfile
from typing import Any

import numpy as np
import ray
import torch
import torch.nn.functional as F
from PIL import Image
from ray import tune
from ray.tune.search.optuna import OptunaSearch
from timm.optim import create_optimizer_v2
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from ablate.data.loading import open_dataset
from ablate.execution.ray.local import kept_local
from ablate.study.data import DataSpec
from benchmarks.speed.peers import Shape, timm_swin
from benchmarks.speed.study import GRID, MODEL, POINTS, TRAIN


class Images(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, pixels: np.ndarray, labels: np.ndarray, transform: Any) -> None:
        self.pixels, self.labels, self.transform = pixels, labels, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index, 0])), int(self.labels[index])


def train(config: dict[str, Any], data: Any) -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain = [transforms.ToTensor(), transforms.Normalize(data.mean, data.std)]
    augmented = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), *plain]
    training = Images(data.train.images, data.train.labels, transforms.Compose(augmented))
    validation = Images(data.val.images, data.val.labels, transforms.Compose(plain))
    loader = DataLoader(training, TRAIN["batch_size"], shuffle=True)
    shape = Shape("", 32, batch_size=0, channels=1, **{k: v for k, v in MODEL.items() if k != "block"}, **config)
    net = timm_swin(shape).to(device)
    optimizer = create_optimizer_v2(net, TRAIN["optimizer"], lr=TRAIN["lr"], weight_decay=TRAIN["weight_decay"])
    total = TRAIN["epochs"] * len(loader)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / 0.2, (total - t) / 0.8) / total)
    for _ in range(TRAIN["epochs"]):
        net.train()
        for images, labels in loader:
            F.cross_entropy(net(images.to(device)), labels.to(device), label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        net.eval()
        with torch.no_grad():
            right = sum(int((net(x.to(device)).argmax(1).cpu() == y).sum()) for x, y in DataLoader(validation, 128))
        with tempfile.TemporaryDirectory() as folder:
            torch.save({"net": net.state_dict(), "optimizer": optimizer.state_dict()}, f"{folder}/state.pt")
            tune.report({"accuracy": right / len(validation)}, checkpoint=tune.Checkpoint.from_directory(folder))


def main(out: str) -> None:
    data = open_dataset(DataSpec())
    with kept_local():
        ray.init(address="local")
        resources = {"cpu": 1, "gpu": int(torch.cuda.is_available())}
        results = tune.Tuner(
            tune.with_resources(tune.with_parameters(train, data=data), resources),
            param_space={key: tune.choice(values) for key, values in GRID.items()},
            tune_config=tune.TuneConfig(
                metric="accuracy",
                mode="max",
                search_alg=OptunaSearch(points_to_evaluate=POINTS),
                num_samples=len(POINTS),
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=out, verbose=0),
        ).fit()
        accuracies = [result.metrics["accuracy"] for result in results]
        ray.shutdown()
    print(json.dumps(accuracies))


if __name__ == "__main__":
    main(sys.argv[1])
