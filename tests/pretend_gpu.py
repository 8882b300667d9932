"""A pretend GPU: CPU tensors with a mark on their storage, under CUDA's rules for mixing devices.

Values are real, so scores must equal the CPU's. It knows nothing of kernels, graphs, streams, memory or speed.
"""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

# These need a value on the host, or copy one from it, so a real device would be waited for.
WAITING = {"item", "tolist", "nonzero", "bincount", "unique", "equal", "new_tensor"}
WAITING |= {"__bool__", "__float__", "__index__", "__int__"}
PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
STREAMS = "Stream", "stream", "current_stream", "synchronize"
NOT_OURS = (__file__, str(Path(torch.__file__).parent))


def tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def there(tensor):
    return hasattr(tensor.untyped_storage(), "pretended")


def put_there(value):
    for tensor in tensors(value):
        tensor.untyped_storage().pretended = True
    return value


class Device(TorchFunctionMode):
    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def wait(self):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith(NOT_OURS):
            frame = frame.f_back
        self.waits[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"] += 1

    def transfer(self, name, tensor, *args, copy=False, **kwargs):
        if name == "to":
            device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        else:
            device, dtype, layout = torch.device(name), None, None
        if like := list(tensors(args)):
            wanted = there(like[0])
        else:
            wanted = there(tensor) if device is None else device.type == "cuda"
        crosses = wanted != there(tensor)
        if crosses:
            self.wait()
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses, memory_format=layout or torch.preserve_format)
        return put_there(result) if wanted else result

    def check(self, name, args, given):
        """An operation on the device may take only scalars and indices from the host."""
        strangers = [tensor for tensor in given if tensor.ndim and not there(tensor)]
        in_place = name.endswith("_") and not name.endswith("__")
        if name in ("__getitem__", "__setitem__"):
            indices = list(tensors(args[1]))
            if any(index.dtype == torch.bool or not index.ndim or not there(index) for index in indices):
                self.wait()
            strangers = [tensor for tensor in strangers if all(tensor is not index for index in indices)]
        if name in WAITING or (name == "copy_" and strangers):
            self.wait()
        illegal = strangers or (in_place and not there(args[0])) or name in ("numpy", "__array__")
        if illegal and name != "copy_":
            raise RuntimeError(f"{name} mixes the GPU and the CPU")

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, dict(kwargs or {})
        if name == "__get__" and function.__self__.__name__ in PROPERTIES and there(args[0]):
            return PROPERTIES[function.__self__.__name__]
        if name in ("to", "cpu", "cuda"):
            return self.transfer(name, *args, **kwargs)
        if name in ("__get__", "__set__", "_parse_to", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        given = list(tensors([args, kwargs]))
        on_device = any(map(there, given))
        if kwargs.get("device") is not None:
            on_device, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", "cpu"
            if on_device and name in ("tensor", "as_tensor"):
                self.wait()
        elif on_device:
            self.check(name, args, given)
        result = function(*args, **kwargs)
        return put_there(result) if on_device and name != "copy_" else result


@contextmanager
def pretend_gpu():
    """Inside, --device cuda works. It gives a count of the waits, by source line."""
    waits, submit, load = Counter(), ThreadPoolExecutor.submit, torch.load

    def in_a_worker(job, *args):  # a mode holds for one thread only
        with Device(waits):
            return job(*args)

    def load_there(file, map_location=None, **options):
        value = load(file, map_location="cpu", **options)
        return put_there(value) if str(map_location).startswith("cuda") else value

    with (
        mock.patch.object(ThreadPoolExecutor, "submit", lambda pool, *job: submit(pool, in_a_worker, *job)),
        mock.patch.object(torch, "load", load_there),
        mock.patch.multiple(torch.cuda, **dict.fromkeys(STREAMS, mock.DEFAULT)),
        mock.patch("common.Graph", lambda function, *_: function),
        mock.patch("common.use_matmul"),
        Device(waits),
    ):
        yield waits
