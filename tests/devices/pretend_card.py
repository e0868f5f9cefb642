"""A device called "card", which computes on the CPU but is as strict as a GPU.

Meta and fake tensors have no values, so a probe or a sweep stops at its first `.item()`. These
have values. As on CUDA, an operation refuses to mix them with tensors in main memory, NumPy cannot
read them, and the device has a random generator of its own. `counts` says how often the host has
had to wait for it, and how many bytes have been allocated on it. A non-blocking copy to main memory
holds rubbish until the host waits, or has asked a few times whether it has arrived.

Importing this changes torch for good, so only a process of its own may do it.
"""

from collections import Counter

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten, CPU, counts = torch.ops.aten, torch.device("cpu"), Counter()
ON_THE_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
generator = torch.Generator()
queued = []  # copies to main memory, each with the values that are yet to arrive


def arrive(count=None):
    for target, values in queued[:count]:
        target.copy_(values)
    del queued[:count]


def wait():
    counts["waits"] += 1
    arrive()


class Event:
    def __init__(self):
        self.last, self.asked = queued[-1:], 0

    def query(self):
        self.asked += 1
        places = [at for at, each in enumerate(queued) if self.last and each is self.last[0]]
        if places and self.asked > 2:
            arrive(places[0] + 1)
        return not places or self.asked > 2

    synchronize = staticmethod(wait)


class Card:
    """What `torch.card` offers."""

    class Stream:
        record_event, synchronize = Event, wait

    current_stream = staticmethod(lambda device=None: Card.Stream)
    is_available = is_initialized = staticmethod(lambda: True)
    device_count = staticmethod(lambda: 1)
    current_device = staticmethod(lambda: 0)
    _is_in_bad_fork = staticmethod(lambda: False)
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    manual_seed = manual_seed_all = staticmethod(lambda seed: generator.manual_seed(seed + 1))
    get_rng_state = staticmethod(lambda device=None: generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: generator.set_state(state))


_setup_privateuseone_for_python_backend("card", Card())
torch.__future__.set_swap_module_params_on_conversion(True)  # so ties survive, as on CUDA
CARD = torch.device("card", 0)


def on_card(value):
    return isinstance(value, torch.Tensor) and value.device.type == "card"


def point_at(tensor, other):
    """Make `tensor` show the very memory of `other`, which is on the other device."""
    memory = other.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), tensor.device, memory.nbytes()
    )
    same.owner = memory
    place = other.storage_offset(), other.shape, other.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(ON_THE_CPU, tensor, same, *place)


def down(value):
    if on_card(value) and not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=CPU)
    if on_card(value):
        return point_at(torch.empty(0, dtype=value.dtype, device=CPU), value)
    return CPU if isinstance(value, torch.device) else value


def up(value):
    if not isinstance(value, torch.Tensor):
        return value
    counts["bytes"] += value.nbytes
    return point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def run(op, *arguments, **options):
    given = [each for each in tree_leaves((arguments, options)) if torch.is_tensor(each)]
    may_mix = op.overloadpacket in (aten.index, aten._index_put_impl_) and on_card(given[0])
    if not may_mix and any(each.is_cpu and each.ndim for each in given):
        raise RuntimeError(f"{op} expected all tensors to be on the same device")
    waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if waits and op.overloadpacket is not aten.index:
        wait()
    twins = {id(each): down(each) for each in given}
    arguments, options = tree_map(lambda v: twins.get(id(v), down(v)), (arguments, options))
    if torch.Tag.nondeterministic_seeded in op.tags:
        with torch.random.fork_rng(devices=[], device_type="cpu"):
            torch.set_rng_state(generator.get_state())
            result = op(*arguments, **options)
            generator.set_state(torch.get_rng_state())
    else:
        result = op(*arguments, **options)
    originals = {id(twins[id(each)]): each for each in given}
    for each in given:
        if twins[id(each)].shape != each.shape:
            point_at(each, twins[id(each)])
    return tree_map(lambda v: originals[id(v)] if id(v) in originals else up(v), result)


def copy(source, target, non_blocking=False):
    if target.is_cpu:
        wait()
    down(target).copy_(down(source))
    return target


def to_copy(source, non_blocking=False, **options):
    if not (non_blocking and options.get("device") == CPU):
        return aten._to_copy.default.redispatch(ON_THE_CPU, source, **options)
    values = aten._to_copy(down(source), **options)
    queued.append((torch.full_like(values, 77), values))
    return queued[-1][0]


def resize(tensor, size, memory_format=None):
    return point_at(tensor, down(tensor).clone().resize_(size))


everything, particular = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
everything.fallback(run, "PrivateUse1")
particular.impl("_copy_from", copy, "PrivateUse1")
particular.impl("_to_copy", to_copy, "PrivateUse1")
particular.impl("resize_", resize, "PrivateUse1")
for op in (aten.convolution.default, aten.convolution_backward.default):
    particular.impl(op, lambda *a, op=op, **k: run(op, *a, **k), "PrivateUse1")
for op in (
    *(aten.view.default, aten.as_strided.default, aten._reshape_alias.default, aten.unfold.default),
    *(aten.set_.source_Storage_storage_offset, aten.set_.source_Tensor, aten.is_set_to.default),
):
    particular.impl(op, lambda *a, op=op, **k: op.redispatch(ON_THE_CPU, *a, **k), "PrivateUse1")


def autocast_linear(*tensors):
    """Of the operations that autocast lowers, the tests' models use only this one."""
    dtype = torch.get_autocast_dtype("card")
    with torch.autocast("card", enabled=False):
        return aten.linear(*(each if each is None else each.to(dtype) for each in tensors))


everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
particular.impl("linear", autocast_linear, "AutocastPrivateUse1")


def clone(memory, usual=torch.UntypedStorage.clone):
    """`deepcopy` calls this, and the card has no allocator for it."""
    if memory.device.type != "card":
        return usual(memory)
    here = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), CPU, memory.nbytes())
    return up(torch.empty(0, dtype=torch.uint8, device=CPU).set_(here).clone()).untyped_storage()


torch.UntypedStorage.clone = clone
