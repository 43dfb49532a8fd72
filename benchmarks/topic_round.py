"""A site's whole topic round from PostgreSQL, against pandas.read_sql and 500 iterations of tomotopy."""

import argparse
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
from scipy import sparse

import omop_topics
from benchmarks.lda_peers import call_peer, start_peer_worker
from benchmarks.measure import measure_process, print_table
from benchmarks.studies import ALLOW_THRESHOLDS, THRESHOLDS, draw_seed, load_into_postgres, simulate_cdm, write_toml
from benchmarks.topics import build_train_test_counts, compute_perplexity, read_request_models
from omop_topics.exchange.matrices import reindex_columns
from omop_topics.lda.evidence import cell_evidence
from omop_topics.lda.inference import estimate_prior
from omop_topics.lda.model import TopicModel
from omop_topics.site.random_keys import compute_random_keys

TOPIC_COUNT, PEER_ITERATIONS = 25, 500
SIMULATOR_PARAMETERS = {
    "shared_topics": TOPIC_COUNT - 1,
    "terms": 5000,
    "visits_per_person": 3,
    "conditions_per_person": 20,
}


def select_test_person_ids(cdm):
    """Return the people whom `site run` holds out. Its split depends only on person IDs."""
    conditions = duckdb.read_parquet(str(cdm / "condition_occurrence.parquet"))
    person_ids = conditions.filter("condition_concept_id != 0").select("person_id").distinct().fetchnumpy()["person_id"]
    return person_ids[np.argsort(compute_random_keys(person_ids, 1))[: min(len(person_ids) // 10, 20_000)]]


def main(person_count, peer_iterations):
    start_peer_worker()  # Before this process grows, because the worker's peak memory starts from its parent's.
    seed = draw_seed()
    # Store the compiled kernels in Numba's cache.
    model = TopicModel(2).fit(np.eye(4))
    cell_evidence(np.eye(4), model.components_, estimate_prior(np.ones((4, 4)), model.components_))
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        row_count = simulate_cdm(
            directory / "cdm", people=person_count, seed=seed, analyses=["topics"], **SIMULATOR_PARAMETERS
        )["condition_occurrence"]
        with load_into_postgres(directory / "cdm") as source:
            site = write_toml(
                directory / "site.toml", name="site", ledger_dir="ledger", privacy=ALLOW_THRESHOLDS, **source
            )
            study = write_toml(
                directory / "study.toml", name="benchmark", privacy=THRESHOLDS, topics={"k": TOPIC_COUNT}
            )
            site_run = measure_process(sys.executable, "cli", "site run", (site, study), {"out": "inbox"}, directory)
            read_seconds, train_seconds, peak_mb, topics, terms = call_peer(
                "run_topic_round",
                source["cdm"],
                select_test_person_ids(directory / "cdm"),
                TOPIC_COUNT,
                peer_iterations,
            )
        models = read_request_models(omop_topics.coordinator_run(study, directory / "inbox", directory))
        splits = [build_train_test_counts(site, study, models.terms)]
    peer_topics = reindex_columns(sparse.csr_array(topics), terms, models.terms).toarray()
    runs = {
        "`site run`, and the model as released": (site_run.seconds, site_run.peak_mb, models["site"].impute_counts()),
        f"pandas ({read_seconds:.0f} s) and {peer_iterations} iterations of tomotopy ({train_seconds:.0f} s)": (
            read_seconds + train_seconds,
            peak_mb,
            peer_topics,
        ),
    }
    print_table(
        f"A topic round: {person_count:,} people and {row_count:,} diagnoses, simulated with seed {seed}",
        ["Work", "Seconds", "Peak MB", "Perplexity", "Times as long"],
        [
            [label, seconds, round(peak), compute_perplexity(model, splits), seconds / site_run.seconds]
            for label, (seconds, peak, model) in runs.items()
        ],
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("people", nargs="?", type=int, help="the number of people (default: 1,000,000)")
    parser.add_argument("--quick", action="store_true", help="50,000 people")
    parser.add_argument("--peer-iterations", type=int, default=PEER_ITERATIONS)
    options = parser.parse_args()
    main(options.people or (50_000 if options.quick else 1_000_000), options.peer_iterations)
