"""What the pools' workers run. A worker imports this module, so it must load neither torch nor cump."""


def add_one(value):
    return value + 1


def open_device(device, barrier=None):
    import torch

    torch.ones(1, device=device).item()
    if barrier:
        barrier.wait()


class Images:
    """A dataset of float images, each filled with its index modulo 251 and labelled with its index."""

    shape = (3, 224, 224)

    def __len__(self):
        return 1 << 30

    def __getitem__(self, index):
        import torch

        return torch.full(self.shape, index % 251, dtype=torch.float32), index
