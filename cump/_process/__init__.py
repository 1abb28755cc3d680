"""Worker processes: starting them, sending them code, and learning how they ended.

    parent                                        child
    Process.start ── launch file, descriptors ──▶ child.main: device, __main__, then the process object
      popen.py    ── process object, a message ─▶ Process.run
                  ◀─ sentinel, launch file ────── exit status, fault traceback, uncaught exception

What a supervisor, such as a pool, builds on:

settings.plan(count, devices=, env=, threads=, preload=, ignore_interrupts=) -> list[Settings]
    Checks the user's arguments. `Settings.device` is HOST, a GPU's ordinal or None. A replacement worker
    reuses its predecessor's Settings. `settings.allowed_cores()` is the default number of workers.
process.SupervisedProcess(settings, target, args, name=, daemon=)
    `start()` returns without waiting for the child, whatever the size of `args`. With `preload`, it first
    waits until the server is warm, and raises if a module can't be preloaded. Put data before code in `args`:
    a tensor that is both an argument and a function's global travels as whichever is pickled first.
    `sentinel` is a descriptor that becomes readable at the worker's end; `close()` frees its descriptors.
    `death()` gives a `death.Death`: exit code, likely cause, fault traceback, and the uncaught exception
    (a failed import or unpickling included), which the worker doesn't print.
tree.end(processes, grace=)
    SIGTERM, then SIGKILL, for workers and all their descendants; joins them. At exit, daemons are ended this
    way by a multiprocessing.util.Finalize of priority 0, so a supervisor's own needs a higher one.
pickler.TaskPickler, pickler.ReplyPickler
    For `Queue._put(obj, pickler=...)`: the first from parent to worker, the second from worker to parent.
    After a put, keep `pickler.claim_classes()` until the reply has been read: it may name those classes.
remote.pack(exception) -> PackedError, and its `unpack()`
    Neither raises, and a PackedError can be sent in a message or pickled once.
gpu.poison(wait=) -> str | None
    In a worker: the name of the error that has made its CUDA context unusable.
output.drain()
    Call it before resolving a result, so that what the worker printed reaches a notebook's cell first.
    Outside a notebook it returns at once.
"""
