"""One round at a site under thresholds and bins."""

from omop_topics.common.errors import DifferencingRiskError
from omop_topics.exchange.archive import Archive
from omop_topics.exchange.common_tables import ATTRITION, CHARACTERISTICS, COHORT_NOTES, COHORT_SIZE, SKIPPED, STRATA
from omop_topics.exchange.manifest import Manifest
from omop_topics.exchange.tables import ExactValues
from omop_topics.site.cdm.snapshot import Snapshot, snapshot_exists
from omop_topics.site.disclosure.aggregates import COHORT_LABEL, Aggregate, Population, create_aggregates
from omop_topics.site.disclosure.format_1_ledger import find_format_1_conflict
from omop_topics.site.disclosure.gate import Gate, LedgerConflictError
from omop_topics.site.disclosure.ledger import Conflict
from omop_topics.site.runner.cohort_description import count_by_sex_and_age, read_attrition, sum_margins
from omop_topics.site.runner.site_round import SiteRound


def _create_conflict_error(site_round: SiteRound, conflict: Conflict) -> DifferencingRiskError:
    population, earlier_entry, input_name = conflict
    min_cell_count = site_round.plan.site.min_cell_count
    if earlier_entry.snapshot == site_round.snapshot_id or population.label not in earlier_entry.populations:
        fix = f"Restore the settings and files of that release, or change at least {min_cell_count} people."
    elif snapshot_exists(site_round.workspace.get_snapshot_directory(earlier_entry.snapshot)):
        fix = f"To run on the earlier snapshot, add --snapshot {earlier_entry.snapshot}."
    elif earlier_entry.work_directory != site_round.workspace.root:
        fix = f"Run with the site name and work_dir of {earlier_entry.work_directory}, or when more people differ."
    else:
        fix = f"Its snapshot, {earlier_entry.snapshot}, was removed: restore it, or run when more people differ."
    # The label of a variable would disclose which concepts the few people have.
    subject = "the people in this release" if input_name is None else "the data of the people in this release"
    return DifferencingRiskError(
        f"Rejected: {subject} differ only slightly from those in round {earlier_entry.round} of "
        f"{earlier_entry.study!r}, and comparing the two could expose the few who differ. {fix}"
    )


def _describe_cohort(snapshot: Snapshot, cohort_size: int) -> list[ExactValues]:
    steps = read_attrition(snapshot)
    denominators = [None, *(person_count for _, _, person_count in steps)]
    stratum_counts = sum_margins(count_by_sex_and_age(snapshot))
    return [
        COHORT_SIZE.create_values(people=cohort_size, denominator=None),
        CHARACTERISTICS.create_values(people=stratum_counts, denominator=cohort_size, **STRATA),
    ] + [
        ATTRITION.create_values(step=step, reason=reason, people=person_count, denominator=denominator)
        for (step, reason, person_count), denominator in zip(steps, denominators, strict=False)
    ]


def compute_aggregates(site_round: SiteRound, snapshot: Snapshot, cohort: Population) -> list[Aggregate]:
    """Return the exact aggregates of every analysis and of the cohort."""
    registry = site_round.plan.registry
    aggregates, skip_reasons = site_round.run_analyses(
        snapshot,
        lambda name, snapshot: registry[name].load_analysis().run_round(site_round.create_context(name, snapshot)),
        concurrently=True,
    )
    values = [SKIPPED.create_values(reason, analysis=name) for name, reason in skip_reasons.items()]
    if site_round.round_number == 1:
        values += _describe_cohort(snapshot, len(cohort.person_ids))
        values += [COHORT_NOTES.create_values("earlier_snapshot")] if site_round.is_borrowed else []
    return aggregates + create_aggregates(values, cohort)


def release_with_thresholds(site_round: SiteRound, snapshot: Snapshot, header: Manifest) -> tuple[Archive, bytes]:
    """Return the round's result and its bytes."""
    cohort, ledger = Population(COHORT_LABEL, snapshot.get_person_ids()), site_round.workspace.ledger
    if len(cohort.person_ids) < site_round.plan.site.min_cell_count:
        raise site_round.create_small_cohort_error()
    gate = Gate(ledger, site_round.snapshot_id, cohort, header)
    try:
        # Checked now as well as on release, so that a conflict does not cost a whole run.
        gate.check_ledger([cohort])
        if conflict := find_format_1_conflict(ledger, cohort, snapshot, site_round.snapshot_id):
            raise LedgerConflictError(conflict)
        aggregates = compute_aggregates(site_round, snapshot, cohort)
        snapshot.free_memory()
        return gate.release_aggregates(aggregates)
    except LedgerConflictError as error:
        raise _create_conflict_error(site_round, error.conflict) from None
