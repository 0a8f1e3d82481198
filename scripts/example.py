"""ds4mlx from Python: `python scripts/example.py [MODEL]`. With no model it runs the bundled demo."""

import sys

import ds4mlx

with ds4mlx.load(*sys.argv[1:2]) as engine:
    # One call.
    reply = ds4mlx.generate(engine, "What is ds4mlx?", temperature=0)
    print(reply.text)
    print(f"({reply.stats.tokens_per_second:.0f} tokens a second, {reply.stats.accepted} from drafts)\n")

    # A conversation, streamed. The session holds what has been said, so only the new turn is prefilled.
    session = engine.session()
    for question in "What is DSpark?", "How do I get started?":
        messages = [*session.messages, {"role": "user", "content": question}]
        for event in session.stream_generate(messages, think=False, temperature=0):
            if isinstance(event, ds4mlx.Text):
                print(event.text, end="", flush=True)
        print(f"\n({session.stats.cached_tokens} of {session.stats.prompt_tokens} prompt tokens were cached)\n")
