"""The linear relations between a site's tables, over all four analyses and both rounds.

Those within the cases analysis are in case_differencing.py. Each `_link` method adds constraints, and registers the
differences that a reader could try to solve for. The modelled reader knows more than the files disclose: whether a
suppressed count or its complement is small, and which of a site's counts are equal.
"""

from collections import defaultdict
from itertools import pairwise

import numpy as np
from support.case_differencing import CaseConstraints

from omop_topics.analyses.cases.shared import tables as cases
from omop_topics.analyses.orders.shared import tables as orders
from omop_topics.analyses.process.shared import tables as process
from omop_topics.analyses.topics.shared import tables as topics
from omop_topics.common.settings_types import NETWORK
from omop_topics.exchange import common_tables as common
from omop_topics.exchange.tables import RELEASED, TERM_TOTAL, Curves, PeopleCounts, TermCounts
from omop_topics.site.disclosure.cells import PartitionedBags

MAX_TOPICS_PER_PERSON = 4
"""Each needs a weight above 0.2."""


def get_exact_counts(aggregates, table, column="people"):
    """Return the exact (count, denominator) of `column` before the gate, by the table's keys."""
    exact_counts = {}
    for values in (values for values in aggregates if values.table is table):
        keys = [values.keys[key] for key in table.keys] + (
            [values.exact["term"]] if isinstance(table, TermCounts) else []
        )
        columns = [
            np.array(array, object, ndmin=1) for array in (*keys, values.exact[column], values.exact.get("among"))
        ]
        for *key, count, denominator in zip(*np.broadcast_arrays(*columns), strict=True):
            exact_counts[tuple(key)] = count, denominator
    return exact_counts


class SiteConstraints(CaseConstraints):
    def __init__(self, rounds, aggregates, term_counts, parents):
        """`aggregates` has one list per round.

        `term_counts` has the person count of every term, however rare, by group, level and term. `parents` maps a level
        and term to the coarser one that contains it.
        """
        super().__init__(rounds)
        self.rounds, self.aggregates, self.modelled_tables = rounds, aggregates, set()
        self.min_person_count = rounds[0].result.manifest.rule.min_person_count
        self.min_curve_person_count = rounds[0].result.manifest.rule.min_curve_person_count
        self.totals = []
        self.cohort = self.add_table_variables(common.COHORT_SIZE)[()]
        self._link_attrition()
        self._link_characteristics()
        with_terms = self._link_groups()
        self._link_terms(with_terms, term_counts, parents)
        self._link_topics(with_terms)
        admitted = self._link_orders()
        self._link_curves(admitted)
        self._link_cases(admitted)

    def add_table_variables(self, table, round_number=1, column="people"):
        """Return a variable for each count in `table`, constrained by its released bin."""
        self.modelled_tables.add((round_number, table.name))
        keys = [key for key in table.key_names if key != "lag"]
        released_rows = {tuple(row[key] for key in keys): row for row in self.rounds[round_number - 1].read_rows(table)}
        counts = {}
        for key, (true_value, denominator) in get_exact_counts(
            self.aggregates[round_number - 1], table, column
        ).items():
            count = counts[key] = self.add_variable((round_number, table.name, column, *key), true_value)
            low, high = (released_rows.get(key, {}).get(f"{column}_{edge}") for edge in ("low", "high"))
            if low is not None or true_value < self.min_cell_count:
                self.add_released_bin(count, low, high, self.min_cell_count)
            if denominator is None and isinstance(table, PeopleCounts):
                self.totals.append(count)
        return counts

    def add_subset(self, name, subset, total):
        """Constrain `subset` to at most `total`, register the complement as a secret, and return it."""
        complement = self.add_secret(name, total - subset)
        self.add_bounds(complement, low=0, high=np.inf if complement.evaluate(self.true_values) else 0)
        return complement

    def add_suppressible_subset(self, name, subset, total):
        """Apply `add_subset` to a count that the gate also suppresses if its complement is small."""
        complement = self.add_subset(name, subset, total)
        if subset.evaluate(self.true_values) >= self.min_cell_count:
            self.add_bounds(
                complement,
                *(
                    (0, self.min_cell_count - 1)
                    if complement.evaluate(self.true_values) < self.min_cell_count
                    else (self.min_cell_count, np.inf)
                ),
            )

    def _link_attrition(self):
        """Each attrition step is a subset of the previous one, and the last is the cohort."""
        steps = sorted(self.add_table_variables(common.ATTRITION).items())
        for (_, before), (step, after) in pairwise(steps):
            self.add_suppressible_subset(("lost at", *step), after, before)
        self.add_equality(steps[-1][1], self.cohort)

    def _link_characteristics(self):
        """The sexes are disjoint subsets of the cohort, and so are the age groups."""
        by_type = defaultdict(list)
        for key, count in self.add_table_variables(common.CHARACTERISTICS).items():
            self.add_suppressible_subset(("not", *key), count, self.cohort)
            by_type[key[0]].append(count)
        for stratum_type, counts in by_type.items():
            self.add_subset(("unknown", stratum_type), sum(counts), self.cohort)

    def _link_groups(self):
        """Groups partition the cohort, are equal in both rounds, and are the sample that models are applied to."""
        self.group_sizes = sizes = self.add_table_variables(topics.GROUP_SIZE)
        self.add_subset("in no group", sum(sizes.values()), self.cohort)
        for table in (topics.GROUP_SIZE, topics.SAMPLE_SIZE):
            for group, size in self.add_table_variables(table, 2).items():
                self.add_equality(size, sizes[group])
        for key, count in self.add_table_variables(topics.LEFT_OUT).items():
            self.add_suppressible_subset(("nothing left out", *key), count, self.cohort)
        without_terms = self.add_table_variables(topics.WITHOUT_TERMS)
        for group, count in without_terms.items():
            self.add_suppressible_subset(("with terms", *group), count, sizes[group])
        return {group: size - without_terms[group,] for (group,), size in sizes.items()}

    def _link_terms(self, with_terms, term_counts, parents):
        """A term's people have one of its codes. Its model total counts those in the training split."""
        person_counts, children = self.add_table_variables(topics.TERM_PEOPLE), defaultdict(list)
        for key, true_value in term_counts.items():
            if key not in person_counts:
                person_counts[key] = self.add_variable(("rare term", *key), true_value)
                self.add_released_bin(person_counts[key], None, None, self.min_cell_count)
        for (group, level, term), count in person_counts.items():
            self.add_suppressible_subset(("without", group, level, term), count, self.group_sizes[group,])
            if level == "standard" and count.evaluate(self.true_values) >= self.min_cell_count:
                self.add_bounds(with_terms[group] - count, low=0)
            if (level, term) in parents:
                parent = (group, *parents[level, term])
                self.add_subset(("other codes than", group, term), count, person_counts[parent])
                children[parent].append(count)
        for parent, counts in children.items():
            self.add_subset(("counted twice", *parent), person_counts[parent], sum(counts))
        totals = self._add_model_totals(topics.MODEL)
        for (group, term), training_count in totals.items():
            self.add_subset(("held out", group, term), training_count, person_counts[group, "standard", term])

    def _add_model_totals(self, table):
        """Return the training person count by keys and term. Topic cells are fractional, so they are not modelled."""
        self.modelled_tables.add((1, table.name))
        training_counts, rows = {}, self.rounds[0].read_rows(table)
        released_rows = {
            (*(row[key] for key in table.keys), row["term"]): row for row in rows if row["topic"] == TERM_TOTAL
        }
        for values in (values for values in self.aggregates[0] if values.table is table):
            bags = values.exact["bags"]
            if isinstance(bags, PartitionedBags):
                (bags,) = bags.partitions.map(lambda matrix: matrix)
            for term, person_count, tokens in zip(
                values.exact["terms"], (bags > 0).sum(axis=0), bags.sum(axis=0), strict=True
            ):
                key = (*values.keys.values(), term)
                training_counts[key], total = (
                    self.add_variable((table.name, *key), person_count),
                    self.add_variable(None, tokens),
                )
                self.add_subset(("repeats", table.name, *key), training_counts[key], total)
                if key in released_rows:
                    self.add_bounds(total, released_rows[key]["count_low"], released_rows[key]["count_high"])
                if key in released_rows or person_count < self.min_cell_count:
                    self.add_bounds(
                        training_counts[key],
                        *((self.min_cell_count, np.inf) if key in released_rows else (0, self.min_cell_count - 1)),
                    )
        return training_counts

    def _link_topics(self, with_terms):
        """Only people with a term have topics, and each has a few. An overlap is a subset of both its topics."""
        assigned, by_model = self.add_table_variables(topics.ASSIGNED, 2), defaultdict(list)
        for (group, model, topic), count in assigned.items():
            self.add_suppressible_subset(("not in", group, model, topic), count, self.group_sizes[group,])
            self.add_bounds(with_terms[group] - count, low=0)
            by_model[group, model].append(count)
        for (group, _), counts in by_model.items():
            self.add_bounds(MAX_TOPICS_PER_PERSON * with_terms[group] - sum(counts), low=0)
        self._link_prevalence(assigned)
        local_site = self.rounds[0].result.manifest.site
        for key, both in self.add_table_variables(topics.OVERLAP, 2).items():
            group, model, own_topic, topic = key
            own, other = assigned[group, local_site, own_topic], assigned[group, model, topic]
            self.add_subset(("only in the local topic", *key), both, own)
            self.add_subset(("only in the external topic", *key), both, other)
            self.add_subset(("in neither topic", *key), own + other - both, with_terms[group])

    def _link_prevalence(self, assigned):
        """Strata of one type are disjoint subsets of each margin, for a topic's members and for everyone.

        A suppressed stratum reaches the gate as 0, so its people are in the remainder of each margin.
        """
        sizes, member_counts = (
            {
                key: count
                for key, count in self.add_table_variables(table, 2).items()
                if count.evaluate(self.true_values)
            }
            for table in (topics.STRATUM_SIZE, topics.PREVALENCE)
        )
        for key, count in member_counts.items():
            self.add_subset(("not in the topic", *key), count, sizes[key[:-1]])
        counts, parts = sizes | member_counts, defaultdict(list)
        for (group, stratum_type, stratum, *topic), count in (sizes | member_counts).items():
            everyone = (group, "all", "all", *topic)
            counts[everyone] = assigned[group, NETWORK, *topic] if topic else self.group_sizes[group,]
            parts[everyone, stratum_type].append(count)
            if stratum_type == "age_sex":
                for margin in zip(("sex", "age"), stratum.split(), strict=True):
                    parts[(group, *margin, *topic), stratum_type].append(count)
        for (margin, stratum_type), part_counts in parts.items():
            if margin in counts:
                self.add_subset(("in other strata", stratum_type, *margin), sum(part_counts), counts[margin])

    def _link_orders(self):
        """All counts are subsets of the admitted. Order sets are ranked, and a mean requires a minimum person count."""
        admitted, training_count = (
            self.add_table_variables(orders.ADMITTED)[()],
            self.add_table_variables(orders.PEOPLE)[()],
        )
        self.add_subset("never admitted", admitted, self.cohort)
        self.add_subset("tested", training_count, admitted)
        totals = self._add_model_totals(orders.MODEL)
        for table in (orders.ITEMS, orders.TOPIC_PEOPLE):
            for key, count in self.add_table_variables(table).items():
                self.add_suppressible_subset(("without", table.name, *key), count, training_count)
                if table is orders.ITEMS:
                    self.add_equality(count, totals[key[-1:]])
        scored = self.add_table_variables(orders.SCORED)
        for row in self.rounds[0].read_rows(orders.METRICS):
            if row["method"] == "topics" and row["status"] == RELEASED:
                self.add_bounds(scored[row["horizon_minutes"],], low=self.min_person_count)
        nested = [count for _, count in sorted(scored.items())] + [admitted]
        for index, (smaller, larger) in enumerate(pairwise(nested)):
            self.add_subset(("scored only at a longer horizon", index), smaller, larger)
        # An order set below the minimum person count has no released row.
        set_counts = sorted(self.add_table_variables(orders.SET_PEOPLE).items())
        ranked = [count for _, count in set_counts if count.evaluate(self.true_values) >= self.min_person_count]
        for rank, count in enumerate(ranked):
            self.add_suppressible_subset(("without order set", rank), count, admitted)
            self.add_bounds(count, low=self.min_person_count)
        for larger, smaller in pairwise(ranked):
            self.add_bounds(larger - smaller, low=0)
        return admitted

    def _link_curves(self, admitted):
        """Each person in a curve has at least one event day. The discharged are a subset of the admitted."""
        person_counts, event_day_counts = (
            self.add_table_variables(process.CURVES),
            self.add_table_variables(process.CURVES, column="event_days"),
        )
        for (variable, event), count in person_counts.items():
            self.add_bounds(count, low=self.min_curve_person_count)
            self.add_subset(("further event days", variable, event), count, event_day_counts[variable, event])
            total = admitted if event in ("admission", "discharge") else self.cohort
            self.add_subset(("not in the curve", variable, event), count, total)
            if event == "discharge":
                self.add_subset(("never discharged", variable), count, person_counts[variable, "admission"])

    def _link_cases(self, admitted):
        """The adults in the confusion matrices are a subset of the admitted, and the denominator of the documents."""
        adults = self.sum_groups(lambda *group: True)
        self.add_subset("admitted, but not in the cases analysis", adults, admitted)
        for key, count in self.add_table_variables(cases.DOCUMENTS).items():
            self.add_suppressible_subset(("without", *key), count, adults)

    def find_unmodelled_tables(self):
        """Return the (round, name) of each table with a released person count that no constraint covers."""
        return {
            (round_number, name)
            for round_number, exact_round in enumerate(self.rounds, 1)
            for name, (table, rows) in exact_round.result.tables.items()
            if isinstance(table, PeopleCounts | TermCounts | Curves) and rows["people_low"].null_count < len(rows)
        } - self.modelled_tables
