"""TopicModel against tomotopy, scikit-learn and gensim, with the same cores, held-out patients and scorer.

Each model is scored with its own prior. Compilation, and loading documents into a peer, are not timed. `k256` is
the corpus `orders` with only the default fits of TopicModel and gensim.
"""

import argparse
from functools import partial

import numpy as np
from scipy import sparse

from benchmarks.corpora import CORPORA, simulate_corpus
from benchmarks.lda_peers import call_peer, fit_sklearn, infer_sklearn_weights
from benchmarks.measure import SHARED_DATA, measure_call, measure_in_subprocess, print_table
from omop_topics.lda.counts import split_tokens
from omop_topics.lda.inference import infer_weights
from omop_topics.lda.model import TopicModel
from omop_topics.lda.parallel import get_thread_count
from omop_topics.lda.scoring import held_out_likelihood

TOMOTOPY_TIME_RATIO = 11  # tomotopy's time limit, as a multiple of TopicModel's time.
GENSIM_PASSES = 20
INFERENCE_TOKEN_COUNT = 80_000
PERPLEXITY_TOLERANCE = 1.002  # Perplexities within this ratio count as equal.


def compute_perplexity(corpus, topics, prior):
    return held_out_likelihood(corpus.test, topics, prior).perplexity


def fit_topic_model(corpus, **settings):
    """Return (seconds, held-out perplexity)."""
    seconds, _, model = measure_call(TopicModel(corpus.k, **settings).fit, corpus.train)
    return seconds, model.perplexity(corpus.test)


def select_tomotopy_parallelism(corpus):
    """Return tomotopy's fastest (worker count, parallel scheme), from a short trial of each."""
    counts, core_count = corpus.train[:20_000], get_thread_count()
    trials = [(1, "NONE"), *([(core_count, "COPY_MERGE"), (core_count, "PARTITION")] if core_count > 1 else [])]

    def time_trial(trial):
        call_peer("load_tomotopy", counts, corpus.k, *trial, False)
        return call_peer("train_tomotopy", max(3, 2_000_000 // int(counts.sum())))[0]

    return min(trials, key=time_trial)


def compare_tomotopy(corpus, reference_seconds, target, to_the_end):
    """Return a table row per prior setting, with tomotopy's relative time to reach `target`."""
    rows = []
    workers, scheme = select_tomotopy_parallelism(corpus)
    for learns_prior in (False, True):
        call_peer("load_tomotopy", corpus.train, corpus.k, workers, scheme, learns_prior)
        config = f"{workers} x {scheme.lower()}, prior {'learned' if learns_prior else 'fixed'}"
        iterations, seconds, seconds_to_target = 0, 0.0, None
        while (
            iterations < 1_000
            if to_the_end
            else not seconds_to_target and seconds < TOMOTOPY_TIME_RATIO * reference_seconds
        ):
            seconds, *model = call_peer("train_tomotopy", 10)
            iterations, score = iterations + 10, compute_perplexity(corpus, *model)
            seconds_to_target = seconds_to_target or (seconds if score <= target else None)
        relative_time = (
            f"{seconds_to_target / reference_seconds:.1f}"
            if seconds_to_target
            else f"over {int(seconds / reference_seconds)}"
        )
        rows.append((f"tomotopy, {config}, {iterations:,} iterations", seconds, score, relative_time))
    return rows


def compare_gensim(corpus, reference_seconds, target, defaults_only):
    """Yield table rows: gensim's defaults, the shortest TopicModel fit that beats them, and a longer gensim fit."""
    seconds, *model = call_peer("fit_gensim", corpus.train, corpus.k)
    score = compute_perplexity(corpus, *model)
    yield (
        "gensim, defaults",
        seconds,
        score,
        f"TopicModel's defaults are {seconds / reference_seconds:.1f} times as fast",
    )
    if defaults_only:
        return
    for sweeps in (1, 2, 4, 8, 16):
        short_seconds, short_score = fit_topic_model(corpus, max_iter=sweeps)
        if short_score <= score:
            ratio = f"{seconds / short_seconds:.1f} times as fast as gensim's defaults"
            yield f"TopicModel, max_iter={sweeps}", short_seconds, short_score, ratio
            break
    seconds, *model = call_peer("fit_gensim", corpus.train, corpus.k, GENSIM_PASSES)
    score = compute_perplexity(corpus, *model)
    relative_time = (
        f"over {int(seconds / reference_seconds)}" if score > target else f"at most {seconds / reference_seconds:.1f}"
    )
    yield f"gensim, {GENSIM_PASSES} passes", seconds, score, relative_time


def compare_other_peers(corpus, reference_seconds):
    seconds, *model = fit_sklearn(corpus.train, corpus.k, 2 * reference_seconds)
    yield "scikit-learn, online, for twice TopicModel's time", seconds, compute_perplexity(corpus, *model), ""
    seconds, *model = call_peer("fit_gensim", corpus.train, corpus.k)
    yield "gensim, defaults", seconds, compute_perplexity(corpus, *model), ""


def compare_inference(corpus):
    """Return a table row of inference times on the same halves of the test records.

    Each peer runs the fewest iterations that match TopicModel's perplexity, up to 100. The topics are tomotopy's
    latest, because it cannot load another model's.
    """
    counts = sparse.vstack([corpus.test] * int(np.ceil(INFERENCE_TOKEN_COUNT / corpus.test.sum())), format="csr")
    observed, held_out = split_tokens(counts, seed=0)
    is_nonempty = np.diff(observed.indptr) > 0
    _, topics, prior = call_peer("train_tomotopy", 0)
    observed, held_out = observed[is_nonempty], held_out[is_nonempty].tocoo()

    def score_weights(weights):
        probabilities = np.einsum("ij,ji->i", weights[held_out.row], topics[:, held_out.col])
        return float(np.exp(-np.average(np.log(probabilities), weights=held_out.data)))

    attempt_seconds = []

    def find_min_iterations(infer):
        for iterations in (1, 3, 10, 30, 100):
            seconds, weights = infer(iterations)
            attempt_seconds.append(seconds)
            if score_weights(weights) <= PERPLEXITY_TOLERANCE * target_perplexity:
                break
        return seconds, score_weights(weights)

    reference_seconds, _, weights = min(
        (measure_call(infer_weights, observed, topics, prior) for _ in range(3)), key=lambda run: run.seconds
    )
    target_perplexity = score_weights(weights)
    tomotopy_result = find_min_iterations(partial(call_peer, "infer_tomotopy_weights", observed))
    sklearn_result = find_min_iterations(partial(infer_sklearn_weights, topics, prior, observed))
    ratio = min(tomotopy_result[0], sklearn_result[0]) / reference_seconds
    return (
        observed.shape[0],
        reference_seconds,
        target_perplexity,
        *tomotopy_result,
        *sklearn_result,
        ratio,
        min(attempt_seconds) / reference_seconds,
    )


def fit_million_patients():
    """Return (token count, seconds to fit, seconds to transform). Peak memory includes the matrix."""
    counts = sparse.vstack([simulate_corpus(50_000, 20, 5_000, 25).train] * 20, format="csr")
    fit = measure_call(TopicModel(25).fit, counts)
    return int(counts.sum()), fit.seconds, measure_call(fit.value.transform, counts).seconds


def main(names, to_the_end=False):
    TopicModel(3).fit_transform(simulate_corpus(200, 10, 50, 3).train)  # Compiles the kernels.
    inference_rows = []
    for name in (name for name in names if name != "million"):
        if name == "nhds" and not (SHARED_DATA / "nhds2010").is_dir():
            print("\nnhds is skipped: it needs ../shared/data/nhds2010 and ../shared/data/phecodes.")
            continue
        corpus = CORPORA["orders" if name == "k256" else name]()
        seconds, score = fit_topic_model(corpus)
        rows = [("TopicModel, defaults", seconds, score, "")]
        if corpus.true_topics is not None:
            rows.append(("the planted topics", "", compute_perplexity(corpus, corpus.true_topics, corpus.prior), ""))
        if name in ("orders", "k256"):
            rows += compare_gensim(corpus, seconds, score, defaults_only=name == "k256")
        else:
            tomotopy_rows = compare_tomotopy(corpus, seconds, score, to_the_end)
            rows += [*tomotopy_rows, *compare_other_peers(corpus, seconds)]
            inference_rows.append((name, *compare_inference(corpus)))
        person_count, term_count = corpus.train.shape
        print_table(
            f"Fit, {name} ({'real' if corpus.true_topics is None else 'simulated'}): {person_count:,} patients, "
            f"{corpus.train.sum():,} tokens, {term_count:,} terms, k={corpus.k}",
            ["Model", "Seconds", "Perplexity", "Relative time to reach TopicModel's perplexity"],
            rows,
        )
    if inference_rows:
        columns = [
            f"{library} {metric}"
            for library in ("TopicModel", "tomotopy", "scikit-learn")
            for metric in ("seconds", "perplexity")
        ]
        ratios = ["Times as fast as the faster peer", "...when it stops after one iteration"]
        print_table("Applying one model", ["Corpus", "Patients", *columns, *ratios], inference_rows)
    if "million" in names:
        _, peak_mb, measurements = measure_in_subprocess(fit_million_patients)
        columns = ["Tokens", "Fit seconds", "Apply seconds", "Peak MB"]
        print_table("1,000,000 patients (50,000 simulated, 20 times over), k=25", columns, [(*measurements, peak_mb)])


if __name__ == "__main__":
    all_names = [*CORPORA, "million"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="CORPUS", help=f"only these, of: {', '.join(all_names)}, k256")
    parser.add_argument("--quick", action="store_true", help="only the corpus 'short'")
    parser.add_argument("--to-the-end", action="store_true", help="run tomotopy for 1,000 iterations (half an hour)")
    options = parser.parse_args()
    if unknown_names := set(options.names) - {*all_names, "k256"}:
        parser.error(f"unknown corpus {min(unknown_names)!r}")
    main(options.names or (["short"] if options.quick else all_names), options.to_the_end)
