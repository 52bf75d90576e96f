import io

import pytest
import torch

from ablate.data.loading import open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.trainer import Diverged, Execution, Trainer
from tests.studies import TINY
from tests.training.stand_in import Operations

AUGMENTED = {"crop": "pad", "flip": True, "randaugment": 5, "mixup": 0.4, "cutmix": 1, "erasing": 0.2}


@pytest.fixture(scope="module")
def dataset(images):
    return open_dataset(DataSpec(source=str(images), image_size=16))


@pytest.fixture
def make(dataset):
    def make(seed=0, model=None, execution=None, device="cpu", **recipe):
        architecture = architecture_of(TINY | (model or {}), 16, 1, 10)
        return Trainer(architecture, TrainSpec(**{"epochs": 2} | recipe), seed, Batches(dataset, device), execution)

    return make


def accuracy_of(trainer, split):
    return (trainer.predict(split).argmax(1) == split.labels).mean()


def trained(trainer):
    while trainer.epoch < trainer.recipe.epochs:
        trainer.train_epoch()
    return trainer.net.state_dict()


def test_it_learns_and_counts_accuracy_exactly(make, dataset):
    trainer = make(epochs=8, lr=0.02, model={"embed_dim": 16})
    trained(trainer)
    accuracy = accuracy_of(trainer, dataset.val)
    pixels = (torch.tensor(dataset.val.images) / 255 - dataset.mean[0]) / dataset.std[0]
    right = [
        trainer.net(image[None]).argmax() == label for image, label in zip(pixels, dataset.val.labels, strict=True)
    ]
    assert accuracy == sum(map(int, right)) / len(right) > 0.4


def test_the_seed_alone_decides_the_result(make):
    first, again, other = (trained(make(seed, {"drop_path": 0.2}, **AUGMENTED)) for seed in (1, 1, 2))
    torch.testing.assert_close(first, again, atol=0, rtol=0)
    assert not torch.equal(first["head.fc.weight"], other["head.fc.weight"])


@pytest.mark.parametrize("optimizer", ["scaled_muon", "lion"])  # test_graph.py resumes them all
def test_a_resumed_trial_ends_exactly_as_an_undisturbed_one(make, optimizer):
    recipe = {"model": {"drop_path": 0.2}, "optimizer": optimizer, "lr": 1e-3, "batch_size": 133, **AUGMENTED}
    stopped, saved = make(**recipe), io.BytesIO()
    stopped.train_epoch()
    torch.save(stopped.state(), saved)
    resumed = make(**recipe)
    resumed.restore(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    torch.testing.assert_close(trained(resumed), trained(make(**recipe)), atol=0, rtol=0)


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_steps_equal_a_textbook_loop(make, micro_batches):
    recipe = {"optimizer": "sgd", "lr": 0.1, "weight_decay": 0, "warmup": 0, "schedule": "constant", "clip_grad": 0.3}
    trainer, net = make(execution=Execution(micro_batches), batch_size=70, **recipe), make().net
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, nesterov=True)
    for epoch in range(2):
        chunks = trainer.batches.train(trainer.recipe, 0, epoch)
        for images, labels in (batch for chunk in chunks for batch in zip(chunk.images, chunk.targets, strict=True)):
            torch.nn.functional.cross_entropy(net(images), labels, label_smoothing=0.1).backward()
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.3)
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(trained(trainer), net.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("block", ["attention", "spatial_mlp"])
def test_only_matrices_are_decayed(make, block):
    trainer = make(model={"block": block, "position": "both"})
    decayed = {id(p) for group in trainer.step.optimizer.param_groups if group["weight_decay"] for p in group["params"]}
    for name, parameter in trainer.net.named_parameters():
        assert (id(parameter) in decayed) == (name.endswith("weight") and "norm" not in name), name


def test_divergence_is_noticed(make):
    with pytest.raises(Diverged, match="epoch 1"):
        trained(make(optimizer="sgd", lr=1e30, clip_grad=0))


@pytest.mark.parametrize("block", ["attention", "spatial_mlp"])
def test_mixed_precision_gives_autocasts_results_with_far_fewer_casts(make, block):
    ours, plain = (make(model={"block": block}, execution=Execution(2)) for _ in range(2))
    plain.step._cast_together, casts = None, []
    for trainer in (ours, plain):
        trainer.step.dtype = torch.bfloat16
        next(steps := trainer.steps())
        with Operations() as operations:
            next(steps)
        casts.append(operations.calls.count(torch.ops.aten._to_copy.default))
    torch.testing.assert_close(ours.net.state_dict(), plain.net.state_dict(), atol=0, rtol=0)
    assert 0 < casts[0] < casts[1] / 2


@pytest.mark.cuda
@pytest.mark.parametrize("compile", ["never", "always"])
def test_a_gpu_learns_in_mixed_precision(make, dataset, compile):
    trainer = make(epochs=8, lr=0.02, model={"embed_dim": 16}, device="cuda", execution=Execution(compile=compile))
    trained(trainer)
    assert trainer.step.dtype != torch.float32
    assert accuracy_of(trainer, dataset.val) > 0.4


@pytest.mark.cuda
def test_no_step_waits_for_the_gpu(make):
    trainer = make(device="cuda", **AUGMENTED)
    trainer.train_epoch()
    torch.cuda.set_sync_debug_mode("error")
    try:
        images = sum(trainer.steps())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert images == 400 and trainer.step.loss.isfinite()
