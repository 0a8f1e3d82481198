"""Endings of a request's model name that change how it is answered. A name is all that some clients can vary."""

NO_THINK_SUFFIX = "-nothink"
"""Turns thinking off."""

AUTO_THINK_SUFFIX = "-autothink"
"""Turns thinking off in requests that have no tools, which is how a client's side requests differ from its turns."""
