"""The HTTP server: OpenAI's and Anthropic's APIs in front of one engine."""

# Endings of a request's model name that change how it is answered. A name is all that some clients can vary.
NO_THINK_SUFFIX = "-nothink"  # turns thinking off
AUTO_THINK_SUFFIX = "-autothink"  # does so in requests without tools, which is how a client's side requests differ
