"""gensim, tomotopy and pandas, as a process that serves pickled calls on its standard streams.

It runs in the peers' own environment, on an older Python, so it imports nothing from this project.
"""

import os
import pickle
import resource
import sys
import time
import warnings

import numpy as np
import pandas
import tomotopy
from gensim.matutils import Sparse2Corpus
from gensim.models import LdaModel


def build_token_lists(counts):
    names = np.arange(counts.shape[1]).astype(str).astype(object)
    return [
        names[np.repeat(counts.indices[start:stop], counts.data[start:stop])].tolist()
        for start, stop in zip(counts.indptr, counts.indptr[1:], strict=False)
    ]


def build_gensim_documents(counts):
    return list(Sparse2Corpus(counts, documents_columns=False))


class Peers:
    """Holds the latest model of each library. Input conversion is not timed, except in `run_topic_round`."""

    def load_tomotopy(self, counts, k, workers, scheme, learns_prior):
        self.tomotopy_model = tomotopy.LDAModel(k=k, alpha=0.1, eta=0.01, seed=1)
        self.tomotopy_model.optim_interval = 10 if learns_prior else 0
        self.workers, self.scheme, self.term_count = workers, tomotopy.ParallelScheme[scheme], counts.shape[1]
        for document in build_token_lists(counts):
            self.tomotopy_model.add_doc(document)
        self.tomotopy_model.train(0, workers=self.workers, parallel=self.scheme)
        self.training_seconds = 0.0

    def train_tomotopy(self, iterations):
        """Run `iterations` more iterations, and return (cumulative seconds, topics, prior)."""
        model, start = self.tomotopy_model, time.perf_counter()
        model.train(iterations, workers=self.workers, parallel=self.scheme)
        self.training_seconds += time.perf_counter() - start
        topics = np.zeros((model.k, self.term_count))
        topics[:, np.array(list(model.used_vocabs), int)] = [model.get_topic_word_dist(k) for k in range(model.k)]
        return self.training_seconds, topics, np.array(model.alpha, float)

    def infer_tomotopy_weights(self, counts, iterations):
        """Return (seconds, weights)."""
        documents = [self.tomotopy_model.make_doc(document) for document in build_token_lists(counts)]
        start = time.perf_counter()
        weights, _ = self.tomotopy_model.infer(documents, iterations=iterations, workers=self.workers)
        return time.perf_counter() - start, np.array(weights)

    def fit_gensim(self, counts, k, passes=1, seed=0):
        """Return (seconds, topics, prior) of gensim's defaults after `passes` passes over `counts`."""
        documents, terms = build_gensim_documents(counts), dict(enumerate(range(counts.shape[1])))
        # The default eval_every scores the training set only to log the result.
        self.gensim_model = LdaModel(num_topics=k, id2word=terms, random_state=seed, eval_every=None)
        start = time.perf_counter()
        self.gensim_model.update(documents, passes=passes)
        return time.perf_counter() - start, self.gensim_model.get_topics(), self.gensim_model.alpha

    def infer_gensim_weights(self, counts):
        weights = self.gensim_model.inference(build_gensim_documents(counts))[0]
        return weights / weights.sum(axis=1, keepdims=True)

    def run_topic_round(self, url, test_person_ids, k, iterations):
        """Return (seconds to read and convert the rows, seconds to train, peak MB, topics, terms)."""
        start = time.perf_counter()
        query = "SELECT person_id, condition_concept_id, condition_start_date FROM cdm.condition_occurrence"
        rows = pandas.read_sql(query, url.replace("postgresql:", "postgresql+psycopg2:")).drop_duplicates()
        rows = rows[(rows.condition_concept_id != 0) & ~rows.person_id.isin(test_person_ids)].sort_values("person_id")
        starts = np.unique(rows.person_id.to_numpy(), return_index=True)[1]
        model = tomotopy.LDAModel(k=k, seed=1)
        for bag in np.split(rows.condition_concept_id.astype(str).to_numpy(object), starts[1:]):
            model.add_doc(bag.tolist())
        train_start = time.perf_counter()
        model.train(iterations, workers=0)
        topics = np.array([model.get_topic_word_dist(topic) for topic in range(k)])
        train_seconds = time.perf_counter() - train_start
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 1024)
        return train_start - start, train_seconds, peak_mb, topics, list(model.used_vocabs)


def serve_calls():
    # The libraries may print, so move the replies to a private copy of standard output.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    warnings.simplefilter("ignore", RuntimeWarning)  # tomotopy warns that multiple workers are nondeterministic.
    peers = Peers()
    while sys.stdin.buffer.peek(1):
        name, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(peers, name)(*arguments), replies)
        replies.flush()


if __name__ == "__main__":
    serve_calls()
