"""The constraints on everything that the cases analysis releases about one site, over two rounds.

The modelled reader knows more than the files disclose: which definitions agree on every person, and that the labels of
round 1 are unchanged in round 2.
"""

import math
from itertools import product

import numpy as np
from support.differencing import ConstraintSystem, LinearExpression
from support.studies import write_site, write_study

import omop_topics
from omop_topics.analyses.cases.shared import tables
from omop_topics.analyses.cases.shared.case_definitions import parse_definitions
from omop_topics.analyses.cases.site.learning import fit_models
from omop_topics.analyses.cases.site.splitting import FOLD_COUNT, MAX_BOUNDARY_SHIFT
from omop_topics.analyses.cases.site.study_data import load_study_data
from omop_topics.analyses.cases.site.validation import count_confusion_cells
from omop_topics.commands.site.context import open_analysis
from omop_topics.exchange.archive import read_archive
from omop_topics.exchange.common_tables import COHORT_SIZE
from omop_topics.simulate import simulate_site

PARTITIONS = [("female", "male", None), ("surgical", "non_surgical"), tuple(tables.AGE_STRATA)]
CELLS = {"tp": (True, True), "fp": (True, False), "fn": (False, True), "tn": (False, False)}


class ExactRound:
    """One round's result file, with the person-level data that it was computed from."""

    def __init__(self, site, study, request, output_directory):
        self.result = read_archive(omop_topics.site_run(site, request or study, output_directory))
        with open_analysis(site, study, "cases", request) as context:
            self.data = data = load_study_data(context)
            self.models = fit_models(context, data)
            own_predictions = data.rule_predictions | {
                method: model.tree_model.predict_log_odds(data.mentions.build_count_matrix(model.features)) > 0
                for method, model in self.models.items()
            }
            definitions = parse_definitions(context.get_request_table(tables.DEFINITIONS).to_pylist())
            self.predictions = {
                (context.site.name, method): predictions for method, predictions in own_predictions.items()
            }
            self.predictions |= dict(
                zip(definitions, data.mentions.apply_definitions(list(definitions.values())).T, strict=True)
            )

    def read_rows(self, table):
        rows = self.result.get_rows(table)
        return [] if rows is None else rows.to_pylist()


def run_two_rounds(directory, *, seed, person_count, initial_label_count, added_label_count, min_cell_count):
    """Return the two ExactRounds of a simulated site with one admission per person, and labels added in between."""
    parameters = {"visits_per_person": 1, "inpatient_share": 1, "note_concepts": 0, "conditions_per_person": 2}
    cdm = simulate_site(
        directory / "cdm",
        "north",
        people=person_count,
        seed=seed,
        labels=person_count,
        analyses=("cases",),
        **parameters,
    )
    header, *lines = (cdm.folder / "labels.csv").read_text().splitlines()
    study = write_study(directory, seed=seed, cases={})
    site = write_site(
        directory, "north", cdm.folder, min_cell_count=min_cell_count, cases={"labels": directory / "labels.csv"}
    )
    (directory / "labels.csv").write_text("\n".join([header, *lines[:initial_label_count]]))
    first_round = ExactRound(site, study, None, directory / "inbox")
    request = omop_topics.coordinator_run(study, directory / "inbox", directory / "out")
    (directory / "labels.csv").write_text("\n".join([header, *lines[: initial_label_count + added_label_count]]))
    return [first_round, ExactRound(site, study, request, directory / "inbox")]


class CaseConstraints(ConstraintSystem):
    """People are grouped by first labelled round (0 if none), split, label and finest stratum.

    The variables are the size of each group, and the number of its people that each definition predicts as cases.
    """

    def __init__(self, rounds):
        super().__init__()
        self.min_cell_count = rounds[0].result.manifest.rule.min_cell_count
        self._group_people(rounds)
        self.sizes = {group: self.add_variable(None, mask.sum()) for group, mask in self.groups.items()}
        self._count_cache = {}
        for round_number, exact_round in enumerate(rounds, 1):
            self._constrain_confusion(round_number, exact_round)
            self._constrain_folds(round_number, exact_round)
            self._constrain_split(round_number)
        self._constrain_agreement(rounds[0])
        (size,) = rounds[0].read_rows(COHORT_SIZE)
        self.add_bounds(self.sum_groups(lambda *group: True), high=size["people_high"])

    def _group_people(self, rounds):
        strata = rounds[0].data.admissions.strata
        first_labelled_round, in_test, is_case = (np.zeros(len(strata["all"]), int) for _ in range(3))
        for round_number, exact_round in reversed(list(enumerate(rounds, 1))):
            labelled = exact_round.data.labelled
            first_labelled_round[labelled.rows] = round_number
            in_test[labelled.rows], is_case[labelled.rows] = labelled.in_test, labelled.is_case
        strata = {**strata, None: ~strata["female"] & ~strata["male"]}
        partitions = [[name for name in stratum_names if name or strata[None].any()] for stratum_names in PARTITIONS]
        group_keys = [
            key for key in product(np.unique(first_labelled_round).tolist(), (0, 1), (0, 1)) if key[0] or not any(key)
        ]
        self.groups = {
            (round_number, in_test_split, group_label, stratum_names): np.logical_and.reduce(
                [
                    first_labelled_round == round_number,
                    in_test == in_test_split,
                    is_case == group_label,
                    *(strata[name] for name in stratum_names),
                ]
            )
            for (round_number, in_test_split, group_label), stratum_names in product(group_keys, product(*partitions))
        }

    def _get_positive_counts(self, predictions):
        if predictions.tobytes() not in self._count_cache:
            counts = {group: self.add_variable(None, (mask & predictions).sum()) for group, mask in self.groups.items()}
            for group, count in counts.items():
                self.add_bounds(self.sizes[group] - count, low=0)
            self._count_cache[predictions.tobytes()] = counts
        return self._count_cache[predictions.tobytes()]

    def sum_groups(self, predicate, counts=None):
        """Return the sum of `counts`, by default the group sizes, over the groups whose key satisfies `predicate`."""
        return sum((count for group, count in (counts or self.sizes).items() if predicate(*group)), LinearExpression())

    def _build_cell_expression(self, predictions, cell, stratum, rounds, splits):
        predicts_case, label = CELLS[cell]

        def is_selected(first_labelled_round, in_test_split, group_label, stratum_names):
            return (
                first_labelled_round in rounds
                and in_test_split in splits
                and group_label == label
                and stratum in ("all", *stratum_names)
            )

        positive_count = self.sum_groups(is_selected, self._get_positive_counts(predictions))
        return positive_count if predicts_case else self.sum_groups(is_selected) - positive_count

    def _constrain_confusion(self, round_number, exact_round):
        completed_rounds = range(1, round_number + 1)
        for row, cell in product(exact_round.read_rows(tables.CONFUSION), CELLS):
            name = (round_number, row["model_site"], row["method"], row["scored_on"], row["stratum"], cell)
            cell_arguments = exact_round.predictions[row["model_site"], row["method"]], cell, row["stratum"]
            splits = (1,) if row["scored_on"] == tables.TEST else (0, 1)
            count = self.add_secret(name, self._build_cell_expression(*cell_arguments, completed_rounds, splits))
            self.add_released_bin(count, row[f"{cell}_low"], row[f"{cell}_high"], self.min_cell_count)
            self.add_secret(
                (*name, "of the training split"), self._build_cell_expression(*cell_arguments, completed_rounds, (0,))
            )
            self.add_secret(
                (*name, "added in this round"), self._build_cell_expression(*cell_arguments, (round_number,), splits)
            )

    def _build_class_size(self, rounds, splits, label):
        return self.sum_groups(
            lambda first_labelled_round, in_test_split, group_label, stratum_names: (
                first_labelled_round in rounds and in_test_split in splits and group_label == label
            )
        )

    def _constrain_boundary(self, subset_size, total_size, fifths=1):
        tolerance = FOLD_COUNT * (min(MAX_BOUNDARY_SHIFT, total_size.evaluate(self.true_values) // 15) + 0.5)
        self.add_bounds(FOLD_COUNT * subset_size - fifths * total_size, -math.floor(tolerance), math.floor(tolerance))

    def _constrain_split(self, round_number):
        for label in (0, 1):
            self._constrain_boundary(
                *(self._build_class_size((round_number,), splits, label) for splits in ((1,), (0, 1)))
            )

    def _constrain_folds(self, round_number, exact_round):
        fold_sizes_by_label = {}
        for row in exact_round.read_rows(tables.FOLDS):
            model = exact_round.models[row["method"]]
            fold = model.tree_model.search.folds[row["fold"] - 1]
            exact_cells = count_confusion_cells(
                fold.log_odds[fold.is_validation] > 0, model.is_case[fold.is_validation]
            )
            cells = {
                cell: self.add_variable((round_number, row["method"], row["fold"], cell), exact_cells[cell])
                for cell in CELLS
            }
            for cell, count in cells.items():
                self.add_released_bin(count, row[f"{cell}_low"], row[f"{cell}_high"], self.min_cell_count)
            for label, size in ((1, cells["tp"] + cells["fn"]), (0, cells["fp"] + cells["tn"])):
                self.add_equality(size, fold_sizes_by_label.setdefault(label, {}).setdefault(row["fold"], size))
        for label, sizes in fold_sizes_by_label.items():
            training_size = self._build_class_size(range(1, round_number + 1), (0,), label)
            self.add_equality(sum(sizes.values()), training_size)
            for fold in range(1, FOLD_COUNT):
                # Each fold boundary is near a multiple of a fifth.
                self._constrain_boundary(
                    sum(sizes[fold_number] for fold_number in range(1, fold + 1)), training_size, fold
                )

    def _constrain_agreement(self, exact_round):
        rules = [exact_round.data.rule_predictions[method] for method in (tables.CONCEPT_SEARCH, tables.ICD)]
        search_counts, icd_counts, both = (
            self._get_positive_counts(predictions) for predictions in (*rules, rules[0] & rules[1])
        )
        cells = {
            "tp": both,
            "fp": {group: search_counts[group] - both[group] for group in both},
            "fn": {group: icd_counts[group] - both[group] for group in both},
            "tn": {group: self.sizes[group] - search_counts[group] - icd_counts[group] + both[group] for group in both},
        }
        for counts in cells.values():
            for count in counts.values():
                self.add_bounds(count, low=0)
        for row, cell in product(exact_round.read_rows(tables.AGREEMENT), CELLS):
            count = self.sum_groups(lambda *group, row=row: row["stratum"] in ("all", *group[-1]), cells[cell])
            self.add_secret(("agreement", row["stratum"], cell), count)
            self.add_released_bin(count, row[f"{cell}_low"], row[f"{cell}_high"], self.min_cell_count)
