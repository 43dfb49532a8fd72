"""Order prediction on the pooled eICU demo against gensim and the baselines, and its latency."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np
from scipy import stats

import omop_topics
from benchmarks.lda_peers import call_peer
from benchmarks.measure import SHARED_DATA, measure_call, parse_quick_flag, print_table
from benchmarks.studies import ALLOW_THRESHOLDS, THRESHOLDS, write_toml
from omop_topics.analyses.orders.shared.tables import MEASURES
from omop_topics.analyses.orders.site.admissions import read_admissions
from omop_topics.analyses.orders.site.evaluation import FOLD_COUNT, select_topic_count
from omop_topics.analyses.orders.site.folds import build_fold
from omop_topics.commands.site.context import open_analysis
from omop_topics.simulate import simulate_site

EICU_VOCABULARIES = ["eICU HICL", "eICU Treatment", "eICU Diagnosis"]
PAPER_PARAMETERS = {"analyses": ["orders"], "order_items": 3400, "orders_per_admission": 80}
PAPER_K, PAPER_PERSON_COUNT = 32, 21_310


def write_settings(directory, cdm, **study):
    site = write_toml(
        directory / "site.toml", name="bench", cdm=str(cdm), ledger_dir="ledger", privacy=ALLOW_THRESHOLDS
    )
    return site, write_toml(directory / "study.toml", name="bench", privacy=THRESHOLDS, **study)


def pool_eicu(directory):
    """Write the three sites as one CDM with distinct IDs. A local concept keeps its vocabulary and code."""
    directory.mkdir()
    sites = sorted(path for path in (SHARED_DATA / "eicu_demo").iterdir() if path.is_dir())
    for table in sorted(path.name for path in sites[0].glob("*.parquet") if path.stem != "cdm_source"):
        queries = []
        for site_index, site in enumerate(sites):
            replacements = []
            for column in duckdb.read_parquet(str(site / table)).columns:
                if column.endswith("concept_id"):
                    replacements.append(f"{column} + ({column} >= 2e9)::INTEGER * {site_index * 10**7} AS {column}")
                elif column in ("person_id", "visit_occurrence_id"):
                    replacements.append(f"{column} + {site_index * 10**8} AS {column}")
            queries.append(f"SELECT * REPLACE ({', '.join(replacements)}) FROM '{site / table}'")
        duckdb.sql(" UNION ALL BY NAME ".join(queries)).write_parquet(str(directory / table))
    return directory


def evaluate_gensim(protocol, train_rows, test_rows, k, seed):
    """Return the metrics of the paper's method: gensim's default LdaModel, on the same items, times and candidates."""
    timelines = protocol.timelines
    _, topics, _ = call_peer("fit_gensim", timelines.count_first_day_items(train_rows), k, 1, seed)

    def score_orders(queries, _):
        return [("gensim", call_peer("infer_gensim_weights", queries) @ topics[:, : timelines.n_orders])]

    return protocol.score_methods(test_rows, score_orders)["gensim"]


def evaluate_fold(fold, seed):
    """Return each method's mean AUC, precision and recall over the test people."""
    ((protocol, split),) = fold.partitions.map(lambda partition: partition)
    result = fold.fit_model()
    k = select_topic_count(
        {int(k): evaluate_gensim(protocol, split.train, split.tune, int(k), seed) for k in result.by_k}
    )
    gensim_metrics = {
        topic_count: evaluate_gensim(protocol, split.development, split.test, topic_count, seed)
        for topic_count in {k, PAPER_K}
    }
    methods = {
        **fold.score_model(result.model),
        f"gensim, k={PAPER_K}": gensim_metrics[PAPER_K],
        "gensim, k tuned": gensim_metrics[k],
    }
    return {method: np.nanmean(values[:, -1], axis=0) for method, values in methods.items()}


def format_interval(differences):
    """Return the mean and its 95% interval, with Nadeau and Bengio's correction for overlapping training sets."""
    error = differences.std(ddof=1) * np.sqrt(1 / len(differences) + 1 / (FOLD_COUNT - 1))
    mean, margin = differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * error
    return f"{mean:+.4f} ({mean - margin:+.4f} to {mean + margin:+.4f})"


def measure_accuracy(directory, repeat_count):
    settings = write_settings(directory, pool_eicu(directory / "cdm"), shared_vocabularies=EICU_VOCABULARIES, orders={})
    splits = []
    with open_analysis(*settings, "orders") as context:
        for seed in range(1, repeat_count + 1):
            admissions = read_admissions(replace(context, study=context.study.model_copy(update={"seed": seed})))
            splits += [evaluate_fold(build_fold(admissions, fold_index), seed) for fold_index in range(FOLD_COUNT)]
    means = {method: np.array([split[method] for split in splits]) for method in splits[0]}
    print_table(
        f"Orders on the pooled eICU demo: {len(splits)} splits, at 4 hours, 24 hours ahead, top 10",
        ["Method", *MEASURES],
        [[method, *values.mean(axis=0).tolist()] for method, values in means.items()],
    )
    rows = []
    for method_a in ("blend", "topics"):
        for method_b in (method for method in means if method not in (method_a, "blend")):
            gain = means[method_a][:, 1].mean() / means[method_b][:, 1].mean() - 1
            rows.append(
                [
                    f"{method_a} - {method_b}",
                    *map(format_interval, (means[method_a] - means[method_b]).T),
                    f"{gain:+.1%}",
                ]
            )
    print_table("Paired differences, with 95% intervals", ["Difference", *MEASURES, "Relative precision"], rows)


def measure_latency(directory, person_count):
    cdm = simulate_site(
        directory / "cdm", people=person_count, visits_per_person=1, inpatient_share=1, **PAPER_PARAMETERS
    ).folder
    settings = write_settings(directory, cdm, orders={"k": PAPER_K, "cross_validate_below": 0})
    model, rng = omop_topics.site_order_model(*settings), np.random.default_rng(0)
    queries = [rng.choice(list(model.items), 50).tolist() for _ in range(501)]
    milliseconds = [1000 * measure_call(model.suggest, items).seconds for items in queries][1:]
    print_table(
        "One suggestion from a loaded model, given 50 items",
        ["Items in the model", "Median ms", "99th percentile ms"],
        [[len(model.items), *np.percentile(milliseconds, [50, 99]).tolist()]],
    )


def main(quick=False):
    with TemporaryDirectory() as eicu_directory, TemporaryDirectory() as simulated_directory:
        if (SHARED_DATA / "eicu_demo").exists():
            measure_accuracy(Path(eicu_directory), 1 if quick else 3)
        measure_latency(Path(simulated_directory), PAPER_PERSON_COUNT // 10 if quick else PAPER_PERSON_COUNT)


if __name__ == "__main__":
    main(parse_quick_flag(__doc__, "four splits, and fewer people"))
