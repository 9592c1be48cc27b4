"""What a family's table states about each of its methods."""

from __future__ import annotations

import enum
from types import FunctionType
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Sequence, Tuple, Union

from torch import Tensor

if TYPE_CHECKING:
    from fusedops.networks.draws import Draws
    from fusedops.networks.twins import Twin

PLAIN = "plain"  # In place of a repository's name, for the version in the family's own plain network.

Arguments = Mapping[str, Any]  # Those of a call, by name, without the ones that it leaves at their defaults.


class Pool(enum.Enum):
    """Of graphs. They are apart so that what a generator's forward pass keeps outlasts the calls before its backward
    pass."""

    MAIN = enum.auto()
    FROZEN_DISCRIMINATOR = enum.auto()  # One that is being trained takes MAIN.
    MAPPING_AND_AUGMENT = enum.auto()  # These need next to no memory.


class Unshaped(enum.Enum):
    ANY = enum.auto()
    FILTER = enum.auto()  # Of any shape, and needing no gradient.


# A name in a shape stands for the same size throughout a module, and for its attribute if it has one of that name.
Shape = Union[Tuple[Union[int, str], ...], Unshaped]


class WeightSwitch(NamedTuple):
    """A global of the repository that makes its backward passes leave out the gradients of weights."""

    namespace: Callable[[FunctionType], dict[str, Any]]  # Finds, from the author's method, the dict that holds it.
    name: str
    companions: tuple[str, ...]  # Other globals there that bear on a forward pass's backward pass.
    # Whether it leaves the gradients of this call's arguments as they are.
    is_harmless: Callable[[Twin, Arguments], bool]


class Spellings(NamedTuple):
    """Lets a fork's own spelling of a layer count as one of its versions. variants.py says which do."""

    words: tuple[str, ...]  # The optional parameters of the known versions, and the attributes that they test.
    normal_forms: tuple[str, ...]  # Their digests.
    keeps_dtype: bool = False  # No method of its family makes another dtype from float32, so casts may be ignored.


class Method(NamedTuple):
    """A row of a table. With only a name and versions, it runs as written, and is safe to call within a graph."""

    name: str  # "Class.method" or "function"
    versions: Mapping[str, str]  # For each digest, a repository that has it. They all compute the same.

    # The fused form. steps.py says what it takes and returns.
    step: Callable[..., Any] | None = None
    # The fused form of a torch.nn.Sequential among its children.
    sequence_step: Callable[..., Any] | None = None
    spellings: Spellings | None = None
    # The float32 tensors that a step may read from the module. It takes every other attribute for a number or a string.
    tensors: Mapping[str, Shape] | None = None
    # The program's own calls of it are accelerated, and not only those that another known method makes.
    is_entry: bool = False
    # It hands each result of a child to one other child only, so a child may leave its last pass to the next.
    is_chain: bool = False
    # For a chain: a fork's own version is taken too, if that only connects its layers. wiring.py says which do.
    is_open_to_forks: bool = False
    # It wraps a compiled extension, whose sources must be unchanged too.
    is_op: bool = False
    # FUSEDOPS_ACCELERATE_TRAINING=0 leaves it alone.
    is_for_training: bool = False
    # For a whole network, which is replayed as a CUDA graph.
    pool: Pool | None = None
    # The largest batch that gets a graph without a gradient. Past this the GPU is the limit, and not Python.
    most_replayed: int = 16
    # For a chain. A call with a gradient keeps a copy of its inputs. Fusing makes up for that memory only if the call
    # needs this many times as much, and a smaller one runs as written. The flag tells whether weights are trained.
    least_need: Callable[[Twin, bool], float] = lambda *_: 0
    # It is little more than a convolution. Fusing it saves none of Python's time, so a small call runs as written.
    is_bare_convolution: bool = False
    # It never reads a tensor of one element as a number.
    reads_no_value: bool = False
    # It may contain the layers of torch_layers.py.
    has_torch_layers: bool = False
    # What it reads through an attribute that is an object, as "config.data.centered".
    nested_settings: tuple[str, ...] = ()
    # Its step runs under the program's autocast, and gives results of the author's dtype.
    follows_autocast: bool = False
    # For a chain. If not, the author's code gives every derivative but the first.
    has_second_derivative: bool = True
    # Its tensor arguments and results have a row for each sample, and no sample bears on another.
    has_independent_samples: bool = False
    # The memory layout of its arguments has no bearing on that of its result.
    ignores_layout: bool = False
    # For a method that draws random numbers: makes a version of it that takes them from the call's Draws.
    drawing: Callable[[FunctionType, Draws], Callable[..., Any]] | None = None
    # The buffers, in any of its modules, that a call with these arguments may update.
    averages: Callable[[Arguments], tuple[str, ...]] = lambda _: ()
    # For a chain: whether some of the call's convolutions are in float16.
    uses_float16: Callable[[Twin, Arguments], bool] = lambda *_: False
    weight_switch: WeightSwitch | None = None
    # If given, the step reads no value of its tensor arguments, and this makes the result from the step's and the first
    # argument, under plain autograd.
    finish: Callable[[Any, Tensor], Tensor] | None = None
    # Runs in place of the program's call. It takes the author's function, a way to call it accelerated, and the
    # program's arguments.
    entry: Callable[..., Any] | None = None
    # Why a call has no fused form, if it has none.
    obstacle: Callable[[Twin, Arguments], str | None] = lambda *_: None
    # Called when the drop-in finds the method.
    on_discovery: Callable[[], None] | None = None

    label: str = ""  # Such as "family.Class". The catalogue fills it in.
    is_fork: bool = False  # The catalogue has made it, from a row that is open to forks.


class Family(NamedTuple):
    methods: Sequence[Method]
    # The qualified names of decorators that change no result. Each has the decorated function as its only closure.
    decorators: tuple[str, ...] = ()
    # The source of a module that has no file, from its globals.
    source_of: Callable[[dict[str, Any]], str | None] = lambda _: None
