# ruff: noqa: F811 - the fixtures are imported
from itertools import count

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd

from ablate.training.compiling import Compiler
from ablate.training.trainer import Execution
from tests.training.test_trainer import dataset, make, trained  # noqa: F401


@pytest.fixture
def compiled_by(monkeypatch):
    """torch's real tracing, with these functions in place of its slow code generator."""

    def use(forward, backward):
        backend, original = aot_autograd(fw_compiler=forward, bw_compiler=backward), torch.nn.Module.compile
        monkeypatch.setattr(
            torch.nn.Module, "compile", lambda net, **options: original(net, backend=backend, **options)
        )

    yield use
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_one_graph_is_compiled_although_the_last_batch_is_short(make, compiled_by, dataset):
    graphs = []
    compiled_by(lambda graph, inputs: graphs.append(inputs) or graph, lambda graph, inputs: graph)
    recipe = {"model": {"block": "attention"}, "batch_size": 150, "optimizer": "sgd"}
    trainer = make(execution=Execution(compile="always"), **recipe)
    torch.testing.assert_close(trained(trainer), trained(make(**recipe)), atol=1e-5, rtol=1e-4)
    trainer.predict(dataset.val)
    assert len(graphs) == 1
    assert all(type(side) is int for tensor in graphs[0] for side in tensor.shape), "no dynamic shape"


@pytest.mark.filterwarnings("ignore:.*boxed")
def test_an_error_in_compiling_the_backward_pass_fails_only_a_trial_that_asked(make, compiled_by):
    def broken(graph, inputs):
        tried.append(graph)
        raise RuntimeError("no C compiler")

    tried, recipe = [], {"model": {"depths": [1]}, "epochs": 1, "batch_size": 200}
    compiled_by(lambda graph, inputs: graph, broken)
    unasked = make(**recipe)
    unasked.compiler.compile()  # as it does on a GPU, in a long trial
    torch.testing.assert_close(trained(unasked), trained(make(**recipe)), atol=0, rtol=0)
    assert tried
    torch.compiler.reset()  # or it remembers not to try again
    with pytest.raises(RuntimeError, match="no C compiler"):
        trained(make(execution=Execution(compile="always"), **recipe))


@pytest.mark.parametrize(
    ("device", "steps_left", "expected"), [("cuda", 10_000, 1), ("cuda", 8000, 0), ("cpu", 10_000, 0)]
)
def test_a_gpu_compiles_unasked_only_with_a_quarter_of_an_hour_left(device, steps_left, expected):
    compiler = Compiler(None, "auto", torch.device(device), count(0, 0.1).__next__)
    assert sum(compiler.is_due(steps_left) for _ in range(300)) == expected
