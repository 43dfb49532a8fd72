"""The topic model's peers. gensim and tomotopy run in their own interpreter, because they lag behind Python's releases.

The variable PEERS_PYTHON names that interpreter. The default is the one that `make benchmarks` sets up.
"""

import os
import pickle
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
lazy from sklearn.decomposition import LatentDirichletAllocation

from benchmarks.measure import measure_call

DEFAULT_PYTHON = Path(__file__).parents[1] / ".venv" / "peers" / "bin" / "python"


@cache
def start_peer_worker():
    """Return the worker process, which exits when this process closes its input."""
    python = Path(os.environ.get("PEERS_PYTHON", DEFAULT_PYTHON))
    if not python.exists():
        sys.exit(f"The peers' interpreter {python} does not exist. Run `make peers`, or set PEERS_PYTHON to its path.")
    # -P keeps the benchmarks' module names from shadowing libraries.
    command = [python, "-P", Path(__file__).with_name("peer_worker.py")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def call_peer(name, *arguments):
    """Return the result of the method `name` of `peer_worker.Peers`."""
    worker = start_peer_worker()
    pickle.dump((name, arguments), worker.stdin)
    worker.stdin.flush()
    return pickle.load(worker.stdout)


def fit_sklearn(counts, k, time_limit):
    """Return (seconds, topics, prior) of online variational Bayes after `time_limit` seconds."""
    model = LatentDirichletAllocation(k, doc_topic_prior=0.1, topic_word_prior=0.01, total_samples=counts.shape[0])
    model.set_params(random_state=0, batch_size=512)
    rng, start = np.random.default_rng(0), time.perf_counter()
    while time.perf_counter() - start < time_limit:
        model.partial_fit(counts[rng.integers(counts.shape[0], size=512)])
    return time.perf_counter() - start, model.components_, 0.1


def infer_sklearn_weights(topics, prior, counts, iterations):
    """Return (seconds, weights). scikit-learn takes a symmetric prior. Its workers start too slowly to help."""
    model = LatentDirichletAllocation(len(topics), max_doc_update_iter=iterations).partial_fit(counts[:1])
    model.exp_dirichlet_component_, model.doc_topic_prior_ = topics, prior.mean()
    seconds, _, weights = measure_call(model.transform, counts)
    return seconds, weights
