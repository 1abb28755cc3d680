"""cump beside its peers, in one run, with every value checked: `python -m benchmarks --help`."""

GROUPS = {
    "queue": "cump.Queue, one sender and one reader",
    "objects": "Python objects and NumPy arrays",
    "scaling": "many senders, one reader",
    "pool": "worker pools",
    "waiting": "calls and waits, and how their cost grows",
    "weights": "one state dict, many readers",
    "large": "many tensors, receiving in place, and checkpoints",
    "dropin": "cump.multiprocessing",
    "cluster": "cump.distributed and cump.ray",
}
