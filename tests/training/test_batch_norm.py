"""However a batch is shared out, a model with BatchNorm learns what one process would from the whole of it."""

import multiprocessing

import pytest
import torch
import torch.distributed as dist
from timm.layers import BatchNormAct2d

import ablate
from ablate.data.loading import open_dataset
from ablate.models.families import architecture_of
from ablate.study.data import DataSpec
from ablate.study.train import TrainSpec
from ablate.training.batches.batches import Batches
from ablate.training.trainer import Execution, Trainer
from ablate.usercode.references import registered_reference
from tests.execution.made_up import by_size, ends, pretend_run
from tests.studies import TINY, planner_for, study
from tests.training import methods

# timm's BatchNormAct2d, on a last map of 1×1.
MODEL = {"timm": "test_efficientnet"}


@pytest.fixture(scope="module")
def dataset(images):
    return open_dataset(DataSpec(source=str(images), image_size=16))


def one_epoch(dataset, model, batch_size, execution=None, own=None, **ranks):
    recipe = TrainSpec(epochs=1, batch_size=batch_size, optimizer="sgd", lr=0.01, warmup=0, class_weights="none")
    recipe = recipe.model_copy(update=own)
    trainer = Trainer(architecture_of(model, 16, 1, 10), recipe, 0, Batches(dataset, "cpu", **ranks), execution)
    return trainer.train_epoch(), trainer.weights()


def test_a_last_batch_of_one_image_is_left_out(dataset):
    loss, state = one_epoch(dataset, MODEL, len(dataset.train) - 1)
    assert 1 < loss < 10 and state["bn1.num_batches_tracked"] == 1
    with pytest.raises(ablate.InputError, match=r"train.batch_size: .*BatchNorm"):
        planner_for({"model": {"norm": "batch"}, "train": {"batch_size": 1}}).candidate({})


def test_a_batch_is_never_taken_in_passes(dataset, images, tmp_path):
    model = TINY | {"norm": "batch"}
    torch.testing.assert_close(
        one_epoch(dataset, model, 128, Execution(4)), one_epoch(dataset, model, 128), atol=0, rtol=0
    )

    def too_large(record, resources):
        return ends(record, "out_of_memory") if resources.micro_batches == 1 else by_size(record, resources)

    content = study(images, space={"model.norm": {"choice": ["layer", "batch"]}})
    outcomes = {r.model["norm"]: (r.status, r.reason) for r in pretend_run(content, tmp_path, too_large).records}
    assert outcomes["layer"][0] == "complete" and "lower train.batch_size" in outcomes["batch"][1]


def _process(rank, dataset, model, batch_size, own, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 3), rank=rank, world_size=3)
    torch.save(one_epoch(dataset, model, batch_size, own=own, rank=rank, world_size=3), folder / f"{rank}.pt")


def plain_net():
    layers = [torch.nn.Conv2d(1, 4, 4, 4), BatchNormAct2d(4), torch.nn.Flatten(), torch.nn.Linear(64, 10)]
    return torch.nn.Sequential(*layers)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_plain", [True, False])
def test_three_processes_learn_what_one_does_even_where_one_has_only_a_dummy(dataset, tmp_path, monkeypatch, is_plain):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, batch_size = {"factory": registered_reference(plain_net)}, len(dataset.train) // 2 - 1
    assert len(dataset.train) % batch_size == 2
    own = {}
    if not is_plain:
        model = {"factory": registered_reference(methods.TwoHeads)}
        own = {"loss": registered_reference(methods.with_auxiliary), "ema": 0.5, "freeze": ("trunk.0",)}
    arguments = dataset, model, batch_size, own, tmp_path
    torch.multiprocessing.start_processes(_process, arguments, nprocs=3, start_method="fork")
    expected = one_epoch(dataset, model, batch_size, own=own)
    for rank in range(3):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-5, rtol=1e-4)
