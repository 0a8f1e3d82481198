"""Train the bundled demo model from scripts/demo/text.toml. docs/internals/demo.md says how."""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import mlx.core as mx
import numpy as np

from demo.batches import Batch, batches, grouped
from demo.conversations import TOPICS, Author
from demo.network import Network
from demo.storage import Storage
from demo.training import Schedule, initial, train
from demo.vocabulary import learn_tokenizer
from ds4mlx.config import Config
from ds4mlx.text.tokenizer import Tokenizer
from tests.support.make_checkpoint import make_checkpoint
from tests.support.synthetic.tokenizer import compressed_token_ids

BATCH_TOKENS = 896
REPORT_STEPS = 50


def train_demo(folder: Path, steps: int, seed: int) -> None:
    """Trains a tokenizer and a model from nothing."""
    author = Author(seed)
    shape = json.loads((Path(__file__).parent / "demo/config.json").read_bytes())
    vocabulary = learn_tokenizer(shape["text_config"]["vocab_size"], author)
    make_checkpoint(shape, folder, seed, vocabulary)  # every file, with weights that are still random
    network = read_network(folder)
    mx.random.seed(seed)
    streams = network.config.hc_mult
    network.weights = {name: initial(name, value.shape, streams) for name, value in network.weights.items()}
    lessons = batches(Tokenizer(folder, network.config), author, BATCH_TOKENS, steps)
    run(network, folder, lessons, Schedule(steps), seed)


def fine_tune(base: Path, folder: Path, topics: list[str], steps: int, seed: int) -> None:
    """Teaches a trained model the new answers of some topics, among the other topics so that it forgets none."""
    author = Author(seed)
    author.stressed = topics
    shutil.copytree(base, folder, dirs_exist_ok=True)
    network = read_network(folder)
    lessons = grouped(Tokenizer(folder, network.config), author, author.conversation, BATCH_TOKENS)
    run(network, folder, lessons, Schedule(steps, peak_rate=0.2, rounded_share=1), seed)


def read_network(folder: Path) -> Network:
    config = Config.from_dict(json.loads((folder / "config.json").read_bytes()))
    classes = compressed_token_ids(json.loads((folder / "tokenizer.json").read_bytes()))
    return Network(config, Storage(folder).read(), np.array(classes))


def run(network: Network, folder: Path, lessons: Iterator[Batch], schedule: Schedule, seed: int) -> None:
    storage = Storage(folder)
    progress = train(network, storage, lessons, schedule, seed)
    done = 0
    while recent := list(itertools.islice(progress, REPORT_STEPS)):
        done += len(recent)
        means = "  ".join(f"{name} {np.mean([step[name] for step in recent]):.4f}" for name in recent[0])
        print(f"step {done:5}/{schedule.steps}  {time.process_time():5.0f} CPU s  {means}", flush=True)
    storage.write(network.weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the folder to write; ds4mlx/demo replaces the bundled model")
    add("--base", type=Path, metavar="FOLDER", help="fine-tune this model, and keep its tokenizer")
    add("--topics", nargs="+", default=[], choices=TOPICS, metavar="TOPIC", help="with --base: those that changed")
    add("--steps", type=int, help="default: 2000, or 260 with --base")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.topics and not args.base:
        parser.error("--topics needs --base")
    with tempfile.TemporaryDirectory() as scratch:  # an interrupted run leaves the old model whole
        if args.base:
            fine_tune(args.base, Path(scratch), args.topics, args.steps or 260, args.seed)
        else:
            train_demo(Path(scratch), args.steps or 2000, args.seed)
        shutil.copytree(scratch, args.out, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
