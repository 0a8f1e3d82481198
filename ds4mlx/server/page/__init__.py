"""The chat in a browser: the files in `static`, and the routes that they call."""
