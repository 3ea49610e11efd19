"""The exceptions. A call that raises one has changed nothing, unless a server's answer was lost."""


class Error(Exception):
    """The base of every exception of paceline's own."""


class InvalidError(Error, ValueError):
    """A setting, a shape or a call is not one that is accepted."""


class UnsupportedTensorError(Error, TypeError):
    """A tensor has a type, a layout or a device that paceline does not take."""


class UnknownTensorError(Error, KeyError):
    """No tensor has this name."""

    __str__ = Error.__str__


class NonFiniteError(Error, FloatingPointError):
    """Values hold a NaN or an infinity, or a step would make one."""


class StaleError(Error):
    """A gradient comes from a snapshot that is too old, or of another store."""


class CheckpointError(Error):
    """A file or a folder is damaged, in use, or of another model."""


class IoError(Error, OSError):
    """The operating system refused a request."""


class WaitTimeoutError(Error, TimeoutError):
    """A wait reached its deadline."""


class OutOfMemoryError(Error, MemoryError):
    """The allocator could not provide a buffer."""


class PodError(Error):
    """A pod refused something, or its run has stopped."""


class PublishError(Error):
    """A name is in use, a publisher is gone or has another layout, or shared memory is full."""


class ServerError(Error):
    """A parameter server cannot be reached, is full, refuses the token, or has no model yet."""
