"""Replaying the step as a CUDA graph, once that has proved to do what the eager step does."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ablate.console import notify
from ablate.memory import is_out_of_memory
from ablate.training.lanes import CudaLane
from ablate.training.python_dependence import WATCHED_STEPS, StepTracer
from ablate.training.step import Gradients, Inputs, Step

EAGER_STEPS = 2 + WATCHED_STEPS  # at most, before a step is only a replay
# Shares of the gradient's size, and of the update's. Orthogonalising in bf16 can turn a gradient's last digits into
# several percent of the update.
TOLERANCE, UPDATE_TOLERANCE = 0.05, 0.25


class Replayer:
    """Takes the steps on `inputs`. Those before the capture are real ones, which also make all that a graph needs
    to find in place: the optimiser's state, cuBLAS's workspace, and whatever the model caches."""

    def __init__(self, step: Step, inputs: Inputs, lane: CudaLane | None, *, is_ours: bool) -> None:
        """Without a lane, all steps are eager. `is_ours` says that no code of the step is unknown to us."""
        self.inputs, self._step, self._lane = inputs, step, lane
        called = [step.net, *step.objective.outside_code.values()]
        self._tracer = StepTracer(called, inputs.images.device) if lane and not is_ours else None
        self._watched_left = WATCHED_STEPS if self._tracer else 0
        self._is_warm = False
        self._gradients: Gradients | None = None  # the graph's

    @property
    def is_replaying(self) -> bool:
        return self._gradients is not None

    @property
    def may_compile(self) -> bool:
        """The tracer must see the model's own code run, and a GPU's kernels are checked in an eager step."""
        return not self._watched_left and (self._is_warm or not self.inputs.images.is_cuda)

    def take(self, rate: float) -> None:
        if not self._lane or not self._is_warm:
            gradients, self._is_warm = self._step(self.inputs), True
            if self._tracer and not self._watched_left:
                self._tracer.remember()  # compiling has left its marks on the parameters
        elif self._tracer and self._watched_left:
            gradients = self._watched(self._tracer)
        elif self._gradients is None:
            gradients = self._captured(self._lane)
        else:
            self._lane.replay()
            gradients = self._gradients
        if self.is_replaying and not self._step.includes_update:
            gradients = _copies(gradients)  # the next replay overwrites its own, and an optimiser may keep one
        self._step.finish(gradients, rate)

    def start_over(self) -> None:
        """For a step that now queues other work."""
        if self._lane:
            self._lane.drop_graph()
        self._gradients, self._is_warm = None, False

    def check_model(self) -> None:
        """Before an epoch. Scoring, a short batch and `train()` run the model's code, which a replay does not."""
        if self._tracer and (reason := self._tracer.change()):
            self._give_up(reason)

    def _watched(self, tracer: StepTracer) -> Gradients:
        gradients = tracer.watch(partial(self._step, self.inputs))
        self._watched_left -= 1
        if tracer.reason:
            self._give_up(tracer.reason)
        return gradients

    def _captured(self, lane: CudaLane) -> Gradients:
        """One step, taken twice from the same state: eagerly, and as the graph's first replay."""
        step, count = partial(self._step, self.inputs), len(self._step.parameters)
        tensors = [*self._step.parameters, *self._step.state_tensors(), self.inputs.position]
        if self._tracer:
            tensors += self._tracer.tensors
        tensors = list(dict.fromkeys(tensors))  # a tensor hashes by its identity
        before = _Snapshot(tensors, lane)
        expected, after = step(), _Snapshot(tensors, lane)
        before.restore()
        try:
            gradients = lane.capture(step)
        except Exception as error:
            self._step.abandon()
            if is_out_of_memory(error):
                raise
            cause = str(error.__context__ or error).strip().splitlines()[0]
            reason = f"its step cannot be captured ({cause[:200]})"
        else:
            lane.replay()
            if (
                _agree(tensors[:count], after.values[:count], before.values[:count], UPDATE_TOLERANCE)
                and _agree(tensors[count:], after.values[count:], before.values[count:], TOLERANCE)
                and _gradients_agree(gradients, expected)
            ):
                self._gradients = gradients
                return gradients
            reason = "the graph's first replay differed from the eager step"
        after.restore()
        self._give_up(reason)
        return expected

    def _give_up(self, reason: str) -> None:
        notify(f"Training without a CUDA graph, which is slower, because {reason}.")
        self.start_over()
        self._lane, self._tracer, self._watched_left = None, None, 0


class _Snapshot:
    def __init__(self, tensors: list[Tensor], lane: CudaLane) -> None:
        self._tensors, self._lane = tensors, lane
        self.values, self._random_state = [tensor.detach().clone() for tensor in tensors], lane.random_state()

    @torch.no_grad()
    def restore(self) -> None:
        for tensor, value in zip(self._tensors, self.values, strict=True):
            if all(tensor.stride()):  # an expanded tensor cannot be written to, by the step either
                tensor.copy_(value)
        self._lane.set_random_state(self._random_state)


def _copies(gradients: Gradients) -> Gradients:
    copies = iter(torch._foreach_mul([each for each in gradients if each is not None], 1))  # in few launches
    return [None if each is None else next(copies) for each in gradients]


def _distances(these: Sequence[Tensor], those: Sequence[Tensor]) -> Tensor:
    differences = torch._foreach_sub([each.float() for each in these], [each.float() for each in those])
    return torch.stack(torch._foreach_norm(differences)).cpu()


@torch.no_grad()
def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], origin: Sequence[Tensor], tolerance: float) -> bool:
    """Over all tensors at once: where a gradient is zero but for rounding, Adam's step is noise of full size."""
    errors, sizes = _distances(found, expected), _distances(expected, origin)
    finite = sizes.isfinite()  # a gradient that overflowed fp16, or a mask of infinities
    return bool(errors[finite].norm() <= tolerance * sizes[finite].norm())


def _gradients_agree(found: Gradients, expected: Gradients) -> bool:
    if [each is None for each in found] != [each is None for each in expected]:
        return False
    ours, theirs = ([each for each in gradients if each is not None] for gradients in (found, expected))
    return _agree(ours, theirs, torch._foreach_mul(theirs, 0), TOLERANCE)
