"""Every failure that a user can cause. Each message names the cause and the remedy."""


class Error(Exception):
    """The base of all ds4mlx errors."""


class InputError(Error, ValueError):
    """An argument, a prompt or a text file cannot be used."""


class ContextError(InputError):
    """The sequence does not fit the context."""


class CheckpointError(Error):
    """A model's files are missing, damaged, unreadable or of another kind."""


class DownloadError(Error):
    """The Hub could not supply a model."""


class ResourceError(Error):
    """There is too little memory or disk space."""


class KernelError(Error):
    """A Metal kernel that was asked for cannot run."""


class SessionFileError(Error):
    """A saved session cannot be read or written."""


class RankError(Error):
    """The ranks of a distributed run disagree, or one of them is gone."""
