"""Worker processes: starting them, watching them, and learning how they ended.

    parent                                        child
    Process.start ── launch file, descriptors ──▶ child.main: device, __main__, then the process object
      popen.py    ── process object, a message ─▶ Process.run
                  ◀─ sentinel, launch file ────── exit status, fault traceback, uncaught exception

    process, spawn, info        The public `Process`, `spawn` and `worker_info`.
    settings, gpu               A worker's device, environment and threads.
    popen, interpreter, child   The parent's side of a start, the new interpreter, and the worker's side.
    preload, server, openmp     Warm servers that import modules once and fork workers.
    death, remote, uncaught     How a process ended, and exceptions that cross to its parent.
    lifeline, tree              Noticing a process's end, and ending one with all its descendants.
    descriptor, tracker         Descriptors that stay safe when the program closes them.
    output                      What workers print in a notebook.

A pool builds on `settings.plan`, `process.SupervisedProcess`, `tree.end` and `remote.pack`.
"""
