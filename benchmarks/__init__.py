"""cump beside its peers, in one run, with every value checked: `python -m benchmarks --help`."""

GROUPS = {
    "queue": "cump.Queue, one sender and one reader",
    "objects": "Python objects and NumPy arrays",
    "scaling": "many senders, one reader",
    "pool": "worker pools",
    "actors": "cump.Actor: calls, chains, batches and replicas",
    "waiting": "calls and waits, and how their cost grows",
    "weights": "one state dict, many readers",
    "models": "WeightStream into a server's own parameters, and resident models",
    "large": "many tensors, receiving in place, and checkpoints",
    "dropin": "cump.multiprocessing",
    "loader": "cump.data.DataLoader, a batch of 64 x 3 x 224 x 224 floats",
    "cluster": "cump.distributed and cump.ray",
}
