"""The names that `common` passes on, so that scripts and recipes import nothing else."""

# ruff: noqa: F401
from .datasets import SAMPLE, load_data
from .datasets.arrays import load_npz
from .datasets.base import POOLED, Data, check_size, index_labels, to_input
from .datasets.downloads import TORCHVISION, load_torchvision
from .datasets.folders import load_folder
from .datasets.pictures import SUFFIXES, read_image
from .errors import Refusal, blame, fail
from .flags import note_unused
from .limits import CORES
from .logbook import tensors_in
from .machine import on_interrupt
from .parsing import Help, Parser, count, flag_type, nonnegative, positive, share, whole
from .records import FORMAT, MAY_DIFFER, Outcome, fingerprint, read_metrics
from .views import AMD_AVX512, WideLinear
