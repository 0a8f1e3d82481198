"""The wire formats of the OpenAI and Anthropic APIs."""
