"""CUDA graphs. A small step is bound by launching its kernels, and a graph is one launch."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARM_UP = 3  # plain calls with a shape before it is captured
MOST = 4  # graphs in a thread, since each keeps its activations
LARGE = 2**22  # bytes in a batch, above which the GPU is busy anyway
CAPTURING = threading.Lock()


class Replayed(threading.local):
    """function(w, x, y), replayed on a GPU. It runs the same kernels, so it gives the same bits."""

    def __init__(self, function: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self.function, self.calls, self.graphs = function, Counter[Any](), dict[Any, Any]()

    def __call__(self, *inputs: Tensor) -> Tensor:
        w, x, y = inputs
        if not w.is_cuda or x.nbytes > LARGE:
            return self.function(*inputs)
        key = x.shape, x.stride(), y.shape, y.dtype
        self.calls[key] += 1
        if key not in self.graphs and self.calls[key] > WARM_UP and len(self.graphs) < MOST:
            self.graphs[key] = self.capture([tensor.detach().clone() for tensor in inputs])
        if not self.graphs.get(key):
            return self.function(*inputs)
        graph, places, result = self.graphs[key]
        for place, tensor in zip(places, inputs, strict=True):
            place.copy_(tensor)
        graph.replay()
        return result.clone()

    def capture(self, places: list[Tensor]) -> Any:
        """Nothing for a backbone that cannot be captured, as when it reads a value on the host."""
        graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream(places[0].device)
        with CAPTURING, torch.cuda.device(side.device):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side), torch.autograd.set_multithreading_enabled(False):
                self.function(*places)  # the libraries allocate their workspaces for this stream
                side.synchronize()
                try:
                    graph.capture_begin(capture_error_mode="thread_local")
                    try:
                        result = self.function(*places)
                    finally:
                        graph.capture_end()
                except RuntimeError:
                    return None
        return graph, places, result
