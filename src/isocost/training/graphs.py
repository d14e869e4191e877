"""A whole training step as one CUDA graph, so that a small model does not wait for launches."""

from collections.abc import Callable

import torch
from torch import Tensor

STEPS_BEFORE_CAPTURE = 3


class GraphedStep:
    """The first calls are ordinary steps, which compile and tune the kernels. Later ones replay.

    Recording runs nothing, so every call takes exactly one step.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step = step
        self._stream = torch.cuda.Stream()
        self._graph = torch.cuda.CUDAGraph()
        self._calls = 0

    def __call__(self, rows: Tensor) -> Tensor:
        self._calls += 1
        if self._calls <= STEPS_BEFORE_CAPTURE:
            return self._warm_up(rows)
        if self._calls == STEPS_BEFORE_CAPTURE + 1:
            self._rows = rows.clone()
            with torch.cuda.graph(self._graph, stream=self._stream):
                self._loss = self._step(self._rows)
        self._rows.copy_(rows)
        self._graph.replay()
        return self._loss.clone()

    def _warm_up(self, rows: Tensor) -> Tensor:
        """On the stream that will record, since cuBLAS and autograd keep state for each stream."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            loss = self._step(rows)
        torch.cuda.synchronize()
        return loss
