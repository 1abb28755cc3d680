from tests.sim import arrays

Stream = arrays.Stream


class ExternalStream(Stream):
    pass
