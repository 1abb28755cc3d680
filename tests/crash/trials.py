"""What a torch program does with cump while the soak's workers die around it: one trial in each round.

The program has a helper thread, a pool of CPU workers, and a peer process. On a GPU, the program and its peer
each have a thread that captures graphs.
"""

import contextlib
import functools
import gc
import itertools
import os
import queue
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.multiprocessing

import cump
from cump._weights import receiving, sealing, sending  # noqa: F401 - No forked child need import them.
from tests.crash import captures, manners, meddling, payloads
from tests.crash.payloads import check

PATIENCE = 60  # Seconds. The supervisor reports a hang sooner.
ARRAYS = payloads.HostArrays()

tensors_on = functools.cache(payloads.Tensors)


def check_place(message, device):
    places = {tensor.device.type for tensor in message.tensors}
    assert places == {device}, f"tensors that should be on {device} are on {places}"


def advance(message):
    """Add one to every element in place, and return the message that they now make."""
    for tensor in message.tensors:
        tensor += 1
    return message._replace(first=message.first + 1)


def finish_writing(message):
    """Users of shared memory order their own writes. A wait for the whole GPU would break a capture."""
    if message.tensors[0].is_cuda:
        torch.cuda.current_stream().synchronize()
    return message


def pool_task(message):
    check_place(message, "cpu")
    check(tensors_on("cpu"), message)
    assert not torch.cuda.is_initialized()
    return advance(message)


def weights_of(version):
    return {number: torch.full((300 * number,), version) for number in range(8)}


def version_of(weights):
    (version,) = torch.cat(list(weights.values())).unique().tolist()
    return version


class Trials:
    def __init__(self, device, seed, report_fault):
        self.device, self.seed, self.report_fault = device, seed, report_fault
        self.random = random.Random(f"{seed} trials")
        self.tensors = tensors_on(device)
        self.serials = itertools.count()
        self.orders, self.parcels, self.answers = cump.Queue(), cump.Queue(), cump.Queue()
        self.boxes = [cump.Queue(1), cump.Queue(1)]
        self.context = torch.multiprocessing.get_context("fork")
        self.torch_parcels, self.torch_answers = self.context.Queue(), self.context.SimpleQueue()

    def run(self, rounds):
        peer = self.context.Process(target=self.serve, args=(os.getpid(),))
        peer.start()  # Before this process has touched CUDA.
        self.interrupted = manners.Interrupted(self.random)
        weights = {self.meddle: 16, self.share_twice: 2, self.interrupt: 4, self.fork: 1}
        weights |= {self.kill_in_weight_stream: 2, self.kill_in_resident: 1}
        weights |= dict.fromkeys([self.move, self.use_pool, self.use_torch_queue], 4)
        with (
            cump.Pool(2, maxtasksperchild=100, devices=["cpu"], preload=["torch"]) as self.pool,
            ThreadPoolExecutor(1) as self.helper,
        ):
            for trial in weights:  # So that even the shortest soak has each.
                trial()
            with captures.meanwhile(self.device, self.seed, self.report_fault):
                for trial in self.random.choices(list(weights), list(weights.values()), k=rounds):
                    yield
                    trial()
        self.orders.shutdown()
        peer.join()
        assert peer.exitcode == 0, f"the peer ended with {peer.exitcode}"

    def serve(self, parent):
        """The peer. It ends with its orders, or when their sender is killed."""
        try:
            with (
                captures.meanwhile(self.device, self.seed + 1, self.report_fault),
                contextlib.suppress(cump.ShutDown),
            ):
                while os.getppid() == parent:
                    try:
                        name, *arguments = self.orders.get(timeout=1)
                    except queue.Empty:
                        continue
                    getattr(self, name)(*arguments)
        except BaseException:
            self.report_fault()

    def make(self, arrays, is_shared=False):
        return payloads.make(arrays, self.random, 0, next(self.serials), is_shared)

    def any_device(self):
        return self.random.choice(["cpu", self.device])

    def round_trip(self, message):
        self.boxes[0].put(message)
        return self.boxes[0].get(timeout=PATIENCE)

    def meddle(self):
        """A source changes while it is pickled, while its put waits for room, or at any time."""
        arrays = ARRAYS if self.random.random() < 0.15 else tensors_on(self.any_device())
        message, box = self.make(arrays), self.boxes[0]
        meddle = meddling.choose(self.random, self.random.choice(message.tensors))
        moment = self.random.choice(["pickling", "waiting", "any", "any"])
        delay = payloads.spread(self.random, 1e-6, 1e-3)

        def interfere():
            time.sleep(delay)
            litter = None if moment == "pickling" else meddle()
            if moment == "waiting":
                assert box.get(timeout=PATIENCE) == "in the way"
            return litter

        if moment == "waiting":
            box.put("in the way")
        reducer = meddling.Reducer(meddle) if moment == "pickling" else None
        share = self.random.choice([None, None, False, True])
        interference = self.helper.submit(interfere)
        try:
            box.put((message, reducer), share=share)
        except RuntimeError as error:
            if arrays.device != "cuda" and "resized" not in str(error):  # The only refusals that are allowed.
                raise
            interference.result()
            box.put((message, None), False, share=share)  # There is room, if the refused put sent nothing.
        interference.result()
        got, _ = box.get(timeout=PATIENCE)
        assert box.empty(), "a message was sent twice"
        heads = []
        for tensor, size in zip(got.tensors, got.sizes, strict=True):
            assert len(tensor) in (size, 2 * size), f"a tensor of {size} elements came with {len(tensor)}"
            heads.append(tensor[:size])
        check(arrays, got._replace(tensors=heads))

    def share_twice(self):
        """Two threads send one private tensor by reference, and both references see a later write."""
        message, gate = self.make(tensors_on(self.any_device())), threading.Barrier(2)

        def put(box):
            gate.wait()
            box.put(message, share=True)

        other = self.helper.submit(put, self.boxes[1])
        put(self.boxes[0])
        other.result()
        references = [box.get(timeout=PATIENCE).tensors for box in self.boxes]
        advanced = finish_writing(advance(message))
        for tensors in references:
            check(self.tensors, advanced._replace(tensors=tensors))

    def interrupt(self):
        """A signal handler raises while tensors are pickled, shared or rebuilt."""
        sent, box = self.make(tensors_on(self.any_device())), self.boxes[0]
        if self.random.random() < 0.5:
            sent = sent._replace(tensors=[torch.nn.Parameter(tensor, False) for tensor in sent.tensors])
        self.interrupted.put(box, [sent], share=self.random.choice([None, True]))
        (got,) = self.interrupted.get(box)
        assert got[:-1] == sent[:-1] and box.empty()
        check(self.tensors, got)
        check(self.tensors, sent)

    def move(self):
        """To the peer and back, each reader asking for a device."""
        there, back = self.any_device(), self.any_device()
        self.orders.put(("move_back", there))
        self.parcels.put(sent := self.make(tensors_on(self.any_device())))
        advance(sent)
        got = self.answers.get(timeout=PATIENCE, device=back)
        assert got[:-1] == sent[:-1]
        check_place(got, back)
        check(self.tensors, got)

    def move_back(self, device):
        message = self.parcels.get(timeout=PATIENCE, device=device)
        check_place(message, device)
        self.tensors.stall(self.random)
        self.answers.put(message)

    def use_pool(self):
        """Results are uploaded late and dropped at once, while later tasks need host memory."""
        sent = [self.make(tensors_on(self.any_device())) for _ in range(2)]
        futures = [self.pool.submit(pool_task, message) for message in sent]
        uploads = []
        for message in sent:
            result = futures.pop(0).result(PATIENCE)
            assert result[:-1] == advance(message)[:-1]
            self.tensors.stall(self.random)
            uploads.append(result._replace(tensors=[self.upload(tensor) for tensor in result.tensors]))
            del result
            self.round_trip(self.make(ARRAYS))
        for message in uploads:
            check(self.tensors, message)

    def upload(self, tensor):
        return tensor.to(self.device, non_blocking=True, copy=True)

    def use_torch_queue(self):
        """Tensors in cump's memory go by reference in torch's queues, even if the sender drops them."""
        is_shared = self.random.random() < 0.5
        message = self.make(tensors_on(self.any_device()), is_shared)
        message = finish_writing(message if is_shared else self.round_trip(message))
        header, kept = message[:2], message.tensors if self.random.random() < 0.5 else None
        self.torch_parcels.put(message)
        del message
        self.orders.put(("advance_in_torch_queue",))
        got = self.torch_answers.get()
        assert got[:2] == header
        check(self.tensors, got)
        if kept:
            check(self.tensors, got._replace(tensors=kept))

    def advance_in_torch_queue(self):
        message = self.torch_parcels.get(timeout=PATIENCE)
        self.torch_answers.put(finish_writing(advance(message)))

    @contextlib.contextmanager
    def doomed(self, *actions):
        """Runs each in a forked child, which is killed at a random instant."""

        def kill():
            for pid in pids:
                time.sleep(self.random.uniform(0, 0.03))
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

        pids = []
        for action in actions:
            if (pid := os.fork()) == 0:
                try:
                    gc.freeze()  # The parent's garbage may have CUDA objects in it.
                    action()
                    time.sleep(PATIENCE)
                except BaseException:
                    self.report_fault()
                finally:
                    os._exit(0)
            pids.append(pid)
        killing = self.helper.submit(kill)
        yield killing
        killing.result()

    def kill_in_weight_stream(self):
        """A sender and a receiver die, and this process gets only whole versions, or is told otherwise."""
        stream, own = cump.WeightStream(4096), weights_of(0)

        def send():
            for version in itertools.count(1):
                stream.send(weights_of(version), PATIENCE)

        def follow(receiver, is_over):
            while not is_over():
                try:
                    receiver.load(own, 0.05)
                except (cump.ProducerDied, TimeoutError) as error:
                    if "mixes" in str(error):
                        own.update(weights_of(0))
                version_of(own)

        with stream.subscribe() as receiver:
            with self.doomed(lambda: follow(stream.subscribe(), bool), send) as killing:
                follow(receiver, killing.done)
            with stream.subscribe() as newcomer:
                receiver.close()
                sent = self.helper.submit(stream.send, weights_of(-1), PATIENCE)
                try:
                    newcomer.load(own, PATIENCE)
                except cump.ProducerDied:  # Each receiver is told once, unless a successor has begun.
                    newcomer.load(own, PATIENCE)
                sent.result()
        assert version_of(own) == -1

    def kill_in_resident(self):
        """Two processes die as they load, wait, attach or write."""

        def use(version):
            def load():
                time.sleep(0.005)
                return weights_of(version)

            weights = cump.resident("soak", load)
            assert version_of(weights) in (1, 2, 3)
            return weights

        with self.doomed(lambda: use(1)[3].zero_(), lambda: use(2)[3].zero_()):
            time.sleep(self.random.uniform(0, 0.02))
            weights = use(3)
        assert version_of(weights) == version_of(use(4))
        assert cump.evict("soak")

    def fork(self):
        """Fork while another thread is in cump. The child reads what its parent has dropped, and answers."""
        inherited, answer = self.round_trip(self.make(ARRAYS)), self.make(ARRAYS)
        busy, stop = self.make(ARRAYS), threading.Event()

        def churn():
            while not stop.is_set():
                self.boxes[1].put(busy)
                check(ARRAYS, self.boxes[1].get(timeout=PATIENCE))

        churning = self.helper.submit(churn)
        if (child := os.fork()) == 0:
            try:
                gc.disable()  # The parent's garbage may have CUDA objects in it.
                self.parcels.get(timeout=PATIENCE)
                check(ARRAYS, inherited)
                self.answers.put(answer)
            except BaseException:
                self.report_fault()
            finally:
                os._exit(0)
        stop.set()
        del inherited
        churning.result()
        self.parcels.put(self.make(ARRAYS))
        assert os.waitpid(child, 0)[1] == 0, "a forked child crashed"
        got = self.answers.get(timeout=PATIENCE)
        assert got[:-1] == answer[:-1]
        check(ARRAYS, got)
