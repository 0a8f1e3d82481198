"""Generate a few tokens under a memory budget, and compare the process's peak with the plan.

    python scripts/check_memory.py MODEL --memory 16GB --context 4096

It exits 1 if the peak is over the budget, or under 90% of the plan without its prefill scratch. The scratch is left out
of that floor because only a full chunk at the longest context uses all of it.

With no real weights at hand, `make_checkpoint.py --hollow` makes a full-size checkpoint that is mostly file holes.
"""

import argparse
import resource
import sys

import ds4mlx


def complaint(peak, plan):
    """What is wrong with this peak, if anything is."""
    if peak > plan.budget.bytes:
        return "The peak is over the budget."
    if peak < 0.9 * (plan.total - plan.items["scratch"]):
        return "The peak is under 90% of the plan without its prefill scratch, so the plan wastes memory."
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--memory", required=True)
    parser.add_argument("--context", type=int, default=4096)
    parser.add_argument("--prompt-tokens", type=int, default=2, help="all but the last are prefilled")
    parser.add_argument("--max-tokens", type=int, default=2)
    args = parser.parse_args()
    with ds4mlx.load(args.model, memory=args.memory, context=args.context) as engine:
        prompt = [engine.tokenizer.bos_id, *range(200, 199 + args.prompt_tokens)]
        reply = ds4mlx.generate(engine, prompt, max_tokens=args.max_tokens, temperature=0)
        plan = engine.plan
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"tokens {reply.token_ids}, {plan.slots} slots, {reply.stats}")
    print(f"budget {plan.budget.bytes / 1e9:.2f} GB, plan {plan.total / 1e9:.2f} GB, peak resident {peak / 1e9:.2f} GB")
    print(f"{plan.items['scratch'] / 1e9:.2f} GB of the plan is prefill scratch")
    return complaint(peak, plan)


if __name__ == "__main__":
    sys.exit(main())
