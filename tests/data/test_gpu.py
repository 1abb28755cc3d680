"""The loader and a real GPU: uploads, page-locked batches, and workers that stay off the card."""

import collections
import gc
import itertools
import re
import sys
import threading
import warnings

import pytest

import cump
import cump.multiprocessing as mp
from tests.support.compare import assert_same
from tests.support.gpu import devices_with_context, stall_stream
from tests.support.processes import in_fresh_interpreter, run_python
from tests.support.usage import Usage

torch = pytest.importorskip("torch")

from cump.data import DataLoader  # noqa: E402

pytestmark = pytest.mark.gpu

GPU = "cuda"
BATCH, BATCHES = 4, 40
SHAPE = (3, 128, 128)

Pair = collections.namedtuple("Pair", "left right")
either_way = pytest.mark.parametrize("workers", [0, 2])
either_size = pytest.mark.parametrize("shape", [(128,), SHAPE], ids=["small", "large"])


class Images(torch.utils.data.Dataset):
    def __init__(self, shape=SHAPE, device="cpu"):
        self.shape, self.device = shape, device

    def __len__(self):
        return BATCH * BATCHES

    def __getitem__(self, index):
        return torch.full(self.shape, float(index), device=self.device), index


def check(batches, count=BATCHES):
    assert len(batches) == count
    for number, (images, labels) in enumerate(batches):
        assert labels.tolist() == list(range(number * BATCH, (number + 1) * BATCH))
        assert bool((images.cpu().flatten(1) == labels.cpu()[:, None]).all()), f"batch {number} is wrong"


class Box:
    def __init__(self, content):
        self.content = content

    def pin_memory(self):
        return Box(self.content.pin_memory())


def awkward(samples):
    images, labels = torch.utils.data.default_collate(samples)
    images += torch.arange(SHAPE[-1])
    private = images + 1
    return {
        "nested": [Pair(images, {"labels": labels}), ("text", 3, None)],
        "again": images,
        "tied": [private, private.view(-1), private.view(torch.int32)],
        "tied in a block": [images.view(-1), images.view(torch.int32)],
        "expanded": [labels[:, None].expand(-1, 1 << 10), private[:1].expand(3, -1, -1, -1)],
        "permuted": [images.permute(0, 2, 3, 1), private.contiguous(memory_format=torch.channels_last)],
        "gaps": [images[..., ::2], images[1:3], private[..., 1:]],
        "odd": [torch.ones(0, 2), labels[0], labels > 1, labels.to(torch.bfloat16), (labels * 1j).conj()],
        "rare dtype": private.to(torch.float8_e5m2),
        "array": labels.numpy(),
        "box": Box(labels + 1),
        "sparse": torch.eye(3).to_sparse(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "packed": torch.nn.utils.rnn.pack_sequence([labels.float(), labels[:2].float()]),
    }


def on_gpu(value):
    if isinstance(value, dict):
        return {key: on_gpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return Pair(*map(on_gpu, value)) if isinstance(value, Pair) else type(value)(map(on_gpu, value))
    return value.to(GPU) if isinstance(value, torch.Tensor) else value


@either_way
def test_every_kind_of_tensor_arrives_on_the_gpu(workers):
    dataset = torch.utils.data.Subset(Images(), range(3 * BATCH))
    loader = DataLoader(dataset, BATCH, num_workers=workers, collate_fn=awkward, device=GPU)
    for batch, sent in zip(loader, DataLoader(dataset, BATCH, collate_fn=awkward), strict=True):
        assert_same(list(batch.pop("packed")), list(sent.pop("packed").to(GPU)))
        assert_same(batch.pop("box").content, sent.pop("box").content.to(GPU))
        assert_same(batch.pop("sparse").to_dense(), sent.pop("sparse").to_dense().to(GPU))
        assert_same(batch.pop("parameter"), torch.nn.Parameter(sent.pop("parameter").to(GPU)))
        assert_same(batch, on_gpu(sent))
        assert batch["again"] is batch["nested"][0].left
        assert len({tensor.data_ptr() for tensor in batch["tied"]}) == 1
        for name in ("expanded", "permuted"):
            assert [tensor.stride() for tensor in batch[name]] == [tensor.stride() for tensor in sent[name]]


DTYPES = [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float32, torch.int64, torch.complex128]


def many_tensors(samples):
    """Of odd sizes, so that packing them must mind their alignment."""
    first = samples[0][1]
    return [(torch.arange(1 + 37 * n) % 50 + first).to(DTYPES[n % len(DTYPES)]) for n in range(100)]


@either_way
@in_fresh_interpreter
def test_a_batch_of_many_tensors_goes_up_in_one_transfer_and_one_kernel(workers):
    options = {"num_workers": workers, "persistent_workers": bool(workers), "device": GPU}
    loader = DataLoader(Images((1,)), BATCH, collate_fn=many_tensors, **options)
    for _ in loader:  # The workers start, and the kernel is loaded while the GPU is idle.
        torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        batches = list(loader)
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    work = collections.Counter(name.partition(" (")[0] for name in names if not re.search("Sync|Wait", name))
    assert work == {"Memcpy HtoD": BATCHES, "cump_gather": BATCHES}, work
    assert_same(batches, on_gpu(list(DataLoader(Images((1,)), BATCH, collate_fn=many_tensors))))


@either_way
@in_fresh_interpreter
def test_each_tensor_of_a_batch_owns_its_memory_on_the_gpu(workers):
    kept = []
    for batch in DataLoader(Images((1,)), BATCH, num_workers=workers, collate_fn=many_tensors, device=GPU):
        assert len({tensor.untyped_storage().data_ptr() for tensor in batch}) == len(batch)
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in batch)
        kept.append(batch[1])
    del batch
    gc.collect()
    smallest_allocation = 512
    assert torch.cuda.memory_allocated() == BATCHES * smallest_allocation
    assert [int(tensor.resize_(1 << 20)[0]) for tensor in kept] == list(range(0, BATCH * BATCHES, BATCH))


@either_way
def test_kept_batches_stay_right_and_hold_none_of_cumps_memory(workers):
    usage = Usage()
    batches = list(DataLoader(Images(), BATCH, num_workers=workers, device=GPU, pin_memory=True))
    usage.wait_until_released()
    check(batches)
    assert {part.device.type for batch in batches for part in batch} == {GPU}
    assert not cump.is_shared(batches[0][0])
    assert batches[0][0].resize_(1 << 20).numel() == 1 << 20


@either_way
@either_size
@pytest.mark.parametrize("is_default_stream", [True, False])
def test_a_busy_stream_reads_each_batch_after_the_loop_has_dropped_it(workers, shape, is_default_stream):
    copies = []
    with torch.cuda.stream(None if is_default_stream else torch.cuda.Stream()):
        for images, labels in DataLoader(Images(shape), BATCH, num_workers=workers, device=GPU):
            stall_stream(0.02)
            copies.append((images.clone(), labels.clone()))
        check(copies)


@either_size
def test_a_batch_that_was_uploaded_behind_one_stream_is_safe_on_another(shape):
    batches = iter(DataLoader(Images(shape), BATCH, num_workers=2, device=GPU))
    slow, quick, copies = torch.cuda.Stream(), torch.cuda.Stream(), []
    for number in range(BATCHES):
        if len(batches._orders) > 1:
            batches._orders[1].wait(None)  # So that this call uploads it too.
        with torch.cuda.stream(quick if number % 2 else slow):
            if not number % 2:
                stall_stream(0.02)
            copies.append([part.clone() for part in next(batches)])
    torch.cuda.synchronize()
    check(copies)


@either_way
def test_a_slow_upload_is_waited_for_and_its_source_is_not_reused(workers):
    from cump.data import _upload

    copies = []
    for images, labels in DataLoader(Images(), BATCH, num_workers=workers, device=GPU):
        copies.append((images.clone(), labels.clone()))
        with torch.cuda.stream(_upload._streams[torch.cuda.current_device()]):
            stall_stream(0.02)
    check(copies)


def tied(samples):
    images = torch.stack([image for image, _ in samples])
    return images, images.detach()


@in_fresh_interpreter
def test_no_step_is_given_memory_that_the_upload_of_a_tied_tensor_has_yet_to_write():
    from cump.data import _upload

    batches = iter(DataLoader(Images(), BATCH, num_workers=2, collate_fn=tied, device=GPU))
    for _ in range(BATCHES // 4):
        images, _ = next(batches)
        for order in batches._orders:
            order.wait(None)  # So that the next call starts an upload.
        with torch.cuda.stream(_upload._streams[torch.cuda.current_device()]):
            stall_stream(0.05)
        kept = next(batches)
        activations = [torch.full_like(images, -1) for _ in range(8)]
        torch.cuda.synchronize()
        assert all(bool((each == -1).all()) for each in activations)
        assert kept[0].data_ptr() == kept[1].data_ptr()


@either_way
def test_a_loop_that_never_waits_for_the_gpu_piles_up_no_batches(workers):
    steps = []
    for _ in DataLoader(Images(), BATCH, num_workers=workers, device=GPU):
        assert all(step.query() for step in steps[:-3])
        steps.append(stall_stream(0.04))
    assert len(steps) == BATCHES


def test_persistent_workers_upload_the_right_batches_after_an_early_break():
    loader = DataLoader(Images(), BATCH, num_workers=2, persistent_workers=True, device=GPU)
    for count in (3, BATCHES):
        check(list(itertools.islice(loader, count)), count)


def test_samples_that_are_on_the_gpu_already_are_left_there():
    check(list(DataLoader(Images(device=GPU), BATCH, device=GPU)))


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(cump.DeviceError, match="cuda:63"):
        iter(DataLoader(Images(), device="cuda:63"))


def in_cumps_memory(tensor):
    return cump._core.locate(tensor.data_ptr(), tensor.nbytes) is not None


def pinning_loader(whose):
    options = {"num_workers": 2, "pin_memory": True}
    if whose == "cump":
        return DataLoader(Images(), BATCH, **options)
    options |= {"multiprocessing_context": mp.get_context("fork"), "collate_fn": mp.collate}
    return torch.utils.data.DataLoader(Images(), BATCH, **options)


@pytest.mark.parametrize("whose", ["cump", "torch"])
@in_fresh_interpreter
def test_pin_memory_copies_nothing_and_a_dropped_batch_outlasts_its_upload(whose):
    copies, stream = [], torch.cuda.Stream()
    for images, labels in pinning_loader(whose):
        assert images.is_pinned()
        assert labels.is_pinned()
        assert in_cumps_memory(images)
        assert whose == "torch" or not [each for each in threading.enumerate() if "pin" in each.name]
        with torch.cuda.stream(stream):
            stall_stream(0.02)
            copies.append((images.to(GPU, non_blocking=True), labels.to(GPU, non_blocking=True)))
    stream.synchronize()
    check(copies)


def check_torchs_class_pins_in_place():
    batches = list(torch.utils.data.DataLoader(Images(), BATCH, num_workers=2, pin_memory=True))
    assert all(images.is_pinned() and labels.is_pinned() for images, labels in batches)
    assert all(in_cumps_memory(images) for images, _ in batches)
    check([[part.to(GPU, non_blocking=True) for part in batch] for batch in batches])


def test_under_cump_run_pin_memory_copies_nothing():
    program = f"from {__name__} import check_torchs_class_pins_in_place as check; check()"
    run_python("-m", "cump", "run", sys.executable, "-c", program)


def boxed(samples):
    return Box(torch.stack([image for image, _ in samples]))


@in_fresh_interpreter
def test_a_batch_with_its_own_pin_memory_method_is_not_copied_either():
    for box in DataLoader(Images(), BATCH, num_workers=2, pin_memory=True, collate_fn=boxed):
        assert box.content.is_pinned()
        assert in_cumps_memory(box.content)


@in_fresh_interpreter(CUMP_RELEASE_FENCE="stream")
def test_under_the_stream_fence_pin_memory_copies_and_uploads_stay_right():
    assert all(images.is_pinned() and not in_cumps_memory(images) for images, _ in pinning_loader("cump"))
    test_a_slow_upload_is_waited_for_and_its_source_is_not_reused(2)


class Contexts(Images):
    def __getitem__(self, index):
        return super().__getitem__(index)[0], len(devices_with_context()), torch.cuda.is_initialized()


@pytest.mark.parametrize("method", ["fork", "spawn"])
@in_fresh_interpreter
def test_workers_open_no_context_and_start_with_no_warning_after_cuda_is_up(method):
    torch.ones(1, device=GPU)
    dataset, context = Contexts() if method == "spawn" else Images(), mp.get_context(method)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings(
            "ignore", category=DeprecationWarning
        )  # Python's, for any fork among threads.
        loader = DataLoader(dataset, BATCH, num_workers=1, multiprocessing_context=context, device=GPU)
        if method == "spawn":
            assert not any(contexts.any() or started.any() for _, contexts, started in loader)
        else:  # The second epoch's workers inherit page-locked memory.
            for each in (loader, loader, pinning_loader("torch")):
                check(list(each))
    assert [str(warning.message) for warning in caught] == []
