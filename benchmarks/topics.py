"""The topics analysis: the network model on NHDS, and topic families and the permutation test on simulated sites."""

import argparse
import csv
from collections import Counter
from itertools import combinations
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import sparse

import omop_topics
from benchmarks.measure import SHARED_DATA, print_table
from benchmarks.studies import ALLOW_THRESHOLDS, THRESHOLDS, write_toml
from omop_topics.analyses.topics.coordinator.permutation_test import SIGNIFICANCE_LEVEL
from omop_topics.analyses.topics.shared.models import read_group_models
from omop_topics.analyses.topics.shared.tables import MODELS
from omop_topics.analyses.topics.site.applying import PRIOR_SAMPLE_SIZE
from omop_topics.analyses.topics.site.group_sample import draw_group_sample
from omop_topics.analyses.topics.site.site_counts import count_site
from omop_topics.commands.site.context import open_analysis
from omop_topics.exchange.archive import read_archive
from omop_topics.lda.inference import estimate_prior
from omop_topics.lda.matching import cosine_matrix
from omop_topics.lda.model import TopicModel
from omop_topics.lda.scoring import held_out_likelihood
from omop_topics.simulate import simulate_network

REGIONS = ("midwest", "northeast", "south", "west")


def run_rehearsal(directory, cdms, seed=1, **topics):
    """Rehearse a topics study on `cdms` into `directory`/out, and return (study path, site paths)."""
    study = write_toml(directory / "study.toml", name="benchmark", privacy=THRESHOLDS, seed=seed, topics=topics)
    sites = [
        write_toml(
            directory / f"{cdm.name}.toml", name=cdm.name, cdm=str(cdm), ledger_dir="ledger", privacy=ALLOW_THRESHOLDS
        )
        for cdm in cdms
    ]
    omop_topics.rehearse(study, sites, directory / "out")
    return study, sites


def read_report_table(directory, name):
    with (directory / "out" / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_request_models(request):
    return read_group_models(read_archive(request).get_rows(MODELS), "all")


def build_train_test_counts(site, study, terms):
    """Return a site's training counts, including terms too rare for it to use, and test counts, on `terms`."""
    with open_analysis(site, study, "topics") as context:
        site_counts = count_site(context)
        sample = draw_group_sample(context, site_counts, site_counts.groups[0])
    return (
        sample.corpus.select_terms(terms).counts[sample.train_rows],
        sample.frequent_corpus.select_terms(terms).counts[sample.test_rows],
    )


def compute_perplexity(topics, splits):
    scores = [
        held_out_likelihood(test, topics, estimate_prior(train[:PRIOR_SAMPLE_SIZE], topics)) for train, test in splits
    ]
    return float(
        np.exp(-sum(score.log_likelihood.sum() for score in scores) / sum(score.tokens.sum() for score in scores))
    )


def evaluate_nhds_models(directory, refinements, seed, data_directory=SHARED_DATA):
    """Return (topic count, held-out perplexity on all regions) by model, including a fit to the pooled rows."""
    cdms, phecode_map = (
        [data_directory / "nhds2010" / region for region in REGIONS],
        str(data_directory / "phecodes" / "phecode_map.csv"),
    )
    settings = {"k": 25, "terms": "phecode", "phecode_map": phecode_map, "refinements": refinements, "seeds": 1}
    study, sites = run_rehearsal(directory, cdms, seed, **settings)
    requests = [
        read_request_models(directory / "out" / "exchange" / f"request.round{2 + refinement_count}.zip")
        for refinement_count in range(refinements + 1)
    ]
    splits = [build_train_test_counts(site, study, requests[0].terms) for site in sites]
    matrices = {region: requests[0][region].impute_counts() for region in REGIONS}
    matrices |= {
        f"network, {refinement_count} refinements": models["network"].impute_counts()
        for refinement_count, models in enumerate(requests)
    }
    matrices["pooled"] = (
        TopicModel(25, random_state=seed).fit(sparse.vstack([train for train, _ in splits])).components_
    )
    return {name: (len(topics), compute_perplexity(topics, splits)) for name, topics in matrices.items()}


def match_planted_topics(directory, sites):
    """Yield (planted kind, classified kind, cosine) for each planted topic and its nearest learned topic."""
    models = read_request_models(directory / "out" / "exchange" / "request.round2.zip")
    kinds = {
        (row["site"], int(row["topic"]) - 1): row["kind"] for row in read_report_table(directory, "topic_families")
    }
    for site in sites:
        model = models[site.folder.name]
        cosines = cosine_matrix(site.planted.matrix(models.terms, lambda term: term.concept_id), model.counts)
        for topic, row in zip(site.planted.topics, cosines, strict=True):
            yield topic.kind, kinds[site.folder.name, model.topics[row.argmax()]], row.max()


def report_nhds(quick, seed):
    with TemporaryDirectory() as temporary:
        scores = evaluate_nhds_models(Path(temporary), 1 if quick else 3, seed)
        cosines = [float(row["mean_cosine"]) for row in read_report_table(Path(temporary), "topic_similarity")]
    rows = [(name, *score, f"{score[1] / scores['pooled'][1] - 1:+.2%}") for name, score in scores.items()]
    print_table("NHDS regions, phecodes, k = 25", ["Model", "Topics", "Perplexity", "Above the pooled fit"], rows)
    print(f"\nMean matched cosines: {min(cosines):.3f} to {max(cosines):.3f}.")


def report_families(quick, seed):
    matches = []
    for network_index in range(1 if quick else 3):
        with TemporaryDirectory() as temporary:
            directory = Path(temporary)
            sites = simulate_network(directory / "cdm", 3, seed=seed + network_index, split=3, analyses=("topics",))
            run_rehearsal(directory, [site.folder for site in sites], k=[11, 13], seeds=1)
            matches += match_planted_topics(directory, sites)
    counts, kinds = Counter((planted, kind) for planted, kind, _ in matches), ("shared", "split", "local")
    rows = [(planted, *(counts[planted, kind] for kind in kinds)) for planted in kinds]
    print_table("Simulated networks of three sites", ["Planted", *(f"Classified {kind}" for kind in kinds)], rows)
    print(f"\nThe minimum cosine of a planted topic with a released one: {min(cosine for *_, cosine in matches):.3f}.")


def report_permutation_test(quick, seed):
    with TemporaryDirectory() as temporary:
        directory, site_count = Path(temporary), 6 if quick else 16
        sites = simulate_network(
            directory / "cdm", site_count, people=1500, seed=seed, unrelated=True, analyses=("topics",)
        )
        run_rehearsal(directory, [site.folder for site in sites], k=11, seeds=1, compare_codes=False)
        p_values = np.array([float(row["p_value"]) for row in read_report_table(directory, "topic_similarity")])
    assert len(p_values) == len(list(combinations(sites, 2)))
    rows = [(site_count, len(p_values), int((p_values <= SIGNIFICANCE_LEVEL).sum()), float(np.median(p_values)))]
    print_table(
        "Unrelated simulated sites", ["Sites", "Pairs", f"Significant at {SIGNIFICANCE_LEVEL}", "Median p"], rows
    )


REPORTS = {"nhds": report_nhds, "families": report_families, "permutation": report_permutation_test}


def main(quick=False, names=tuple(REPORTS), seed=1):
    for name in names:
        REPORTS[name](quick, seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", choices=list(REPORTS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    main(options.quick, [options.name] if options.name else REPORTS, options.seed)
