"""Train the bundled demo model from scripts/demo/text.toml. docs/demo.md says how."""

import argparse
import itertools
import json
import shutil
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np

from demo.batches import batches
from demo.conversations import Author
from demo.network import Network
from demo.storage import Storage
from demo.training import initial, train
from demo.vocabulary import learn_tokenizer
from ds4mlx.config import Config
from ds4mlx.text.tokenizer import Tokenizer
from make_checkpoint import make_checkpoint
from synthetic.tokenizer import compressed_token_ids

BATCH_TOKENS = 896
REPORT_STEPS = 50


def train_demo(folder: Path, steps: int, seed: int) -> None:
    author = Author(seed)
    shape = json.loads((Path(__file__).parent / "demo/config.json").read_bytes())
    vocabulary = learn_tokenizer(shape["text_config"]["vocab_size"], author)
    make_checkpoint(shape, folder, seed, vocabulary)  # every file, with weights that are still random
    config = Config.from_dict(json.loads((folder / "config.json").read_bytes()))
    storage = Storage(folder)

    mx.random.seed(seed)
    parameters = {name: initial(name, value.shape, config.hc_mult) for name, value in storage.read().items()}
    network = Network(config, parameters, np.array(compressed_token_ids(vocabulary)))
    progress = train(network, storage, batches(Tokenizer(folder, config), author, BATCH_TOKENS, steps), steps, seed)
    done = 0
    while recent := list(itertools.islice(progress, REPORT_STEPS)):
        done += len(recent)
        means = "  ".join(f"{name} {np.mean([step[name] for step in recent]):.4f}" for name in recent[0])
        print(f"step {done:5}/{steps}  {time.process_time():5.0f} CPU s  {means}", flush=True)
    storage.write(network.weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder to write; ds4mlx/demo replaces the bundled model")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:  # an interrupted run leaves the old model whole
        train_demo(Path(scratch), args.steps, args.seed)
        shutil.copytree(scratch, args.out, dirs_exist_ok=True)


if __name__ == "__main__":
    main()
