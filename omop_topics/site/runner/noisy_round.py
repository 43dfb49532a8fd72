"""One round at a site under differential privacy."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from omop_topics.exchange.archive import Archive
from omop_topics.exchange.common_tables import (
    COHORT_NOTES,
    NOISY_ATTRITION,
    NOISY_CHARACTERISTICS,
    NOISY_COHORT_SIZE,
    SKIPPED,
    STRATA,
)
from omop_topics.exchange.manifest import Manifest
from omop_topics.exchange.noisy_tables import NoisyRows, create_notice
from omop_topics.privacy.analysis import ReleaseContext
from omop_topics.privacy.budget import ATTRITION_FRACTION, COHORT, compute_min_cohort_size, compute_weights
from omop_topics.privacy.queries import NoisySum
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.disclosure.accountant import Accountant
from omop_topics.site.disclosure.charges import Run
from omop_topics.site.disclosure.curator import Contributor, LedgerCurator, LiveInputReader, reject_data_dependent_skips
from omop_topics.site.disclosure.noise_gate import NoiseGate
from omop_topics.site.runner.cohort_description import count_by_sex_and_age, read_attrition, sum_margins
from omop_topics.site.runner.site_round import SiteRound

_UNUSED_BY_ANALYSES = {
    "name",
    "cdm",
    "connect",
    "work_dir",
    "ledger_dir",
    "privacy",
    "memory_limit_mb",
    "execution",
    "cohort",
    "min_cell_count",
    "min_people_per_cell",
}


def _describe_attrition(steps: list[tuple[int, str, int]], histogram: NoisySum) -> list[NoisyRows]:
    """`histogram` counts the people whose last step is each of `steps`; its last bin is the cohort."""
    remaining = np.cumsum(histogram.values[::-1])[::-1]
    noise_sds = histogram.noise_sd * np.sqrt(np.arange(len(steps), 0, -1))
    numbers, reasons, _ = zip(*steps, strict=True)
    return [
        NOISY_COHORT_SIZE.create_rows(people=remaining[-1], people_noise_sd=noise_sds[-1]),
        NOISY_ATTRITION.create_rows(step=numbers, reason=reasons, people=remaining, people_noise_sd=noise_sds),
    ]


def _measure_characteristics(curator: LedgerCurator, snapshot: Snapshot) -> NoisyRows:
    counts = count_by_sex_and_age(snapshot)
    cells = curator.measure_histogram("characteristics", 1 - ATTRITION_FRACTION, counts.ravel())
    noise_sds = cells.noise_sd * np.sqrt(sum_margins(np.ones(counts.shape)))
    people = sum_margins(cells.values.reshape(counts.shape))
    return NOISY_CHARACTERISTICS.create_rows(people=people, people_noise_sd=noise_sds, **STRATA)


@dataclass(frozen=True)
class _NoisyRound:
    site_round: SiteRound
    snapshot: Snapshot
    accountant: Accountant

    def _hash_inputs(self, name: str, contributor: Contributor | None) -> str:
        """Return a digest of all that an analysis reads besides the study and the snapshot."""
        plan, request = self.site_round.plan, self.site_round.request
        digest = hashlib.sha256((request.digest if request else "").encode())
        digest.update(plan.site.model_dump_json(exclude=_UNUSED_BY_ANALYSES, exclude_defaults=True).encode())
        for key, value in plan.plans[name].local_settings or ():
            if isinstance(value, Path):
                value = hashlib.sha256(value.read_bytes()).hexdigest() if value.is_file() else None
            digest.update(f"{key}={value!r}".encode())
        if isinstance(contributor, LiveInputReader):
            digest.update(contributor.hash_live_inputs().encode())
        return digest.hexdigest()

    def create_curator(self, name: str, contributor: Contributor | None = None) -> LedgerCurator:
        plan = self.site_round.plan
        run = Run(
            site=plan.site.name,
            cdm_location=self.accountant.ledger.cdm_location,
            study=plan.study.settings.name,
            fingerprint=plan.study.fingerprint,
            study_mu=plan.mu,
            analysis=name,
            weight=compute_weights(plan.study.specs)[name],
            # Later rounds replay the cohort's counts.
            round=1 if name == COHORT else self.site_round.round_number,
            snapshot=self.site_round.snapshot_id,
            inputs="" if name == COHORT else self._hash_inputs(name, contributor),
            is_exempt=plan.is_simulated_rehearsal,
        )
        return LedgerCurator(self.accountant, self.accountant.begin_run(run), plan.study.settings.seed, contributor)

    def run_analysis(self, name: str, cohort_size: float) -> list[NoisyRows]:
        site_round, plan = self.site_round, self.site_round.plan
        registration = plan.registry[name]
        with reject_data_dependent_skips():
            contributor = registration.load_contributions().create_contributor(
                site_round.create_context(name, self.snapshot)
            )
        entry = site_round.previous_entry
        context = ReleaseContext(
            study=plan.study.settings,
            settings=plan.study.analyses[name],
            site_name=plan.site.name,
            min_cell_count=plan.site.min_cell_count,
            round_number=site_round.round_number,
            cohort_size=cohort_size,
            curator=self.create_curator(name, contributor),
            request=site_round.request,
            previous_result=self.accountant.ledger.read_result(entry) if entry else None,
        )
        return registration.load_private_release().build_release(context)


def release_with_noise(site_round: SiteRound, snapshot: Snapshot, header: Manifest) -> tuple[Archive, bytes]:
    """Return the round's result and its bytes."""
    site = site_round.plan.site
    noisy_round = _NoisyRound(site_round, snapshot, Accountant(site_round.workspace.ledger, site.privacy))
    steps = read_attrition(snapshot)
    remaining = np.array([*(person_count for _, _, person_count in steps[:-1]), snapshot.cohort_size, 0])
    curator = noisy_round.create_curator(COHORT)
    histogram = curator.measure_histogram("attrition", ATTRITION_FRACTION, -np.diff(remaining))
    cohort_size = float(histogram.values[-1])
    min_size = compute_min_cohort_size(site_round.plan.study.specs, curator.study_mu, site.min_cell_count)
    if cohort_size < min_size:
        raise site_round.create_small_cohort_error(min_size)
    # In sequence, so that an analysis that stops the run does so before later ones have spent their budget.
    rows, skip_reasons = site_round.run_analyses(
        snapshot, lambda name, _: noisy_round.run_analysis(name, cohort_size), concurrently=False
    )
    rows += [create_notice(SKIPPED, reason, analysis=name) for name, reason in skip_reasons.items()]
    if site_round.round_number == 1:
        rows += [*_describe_attrition(steps, histogram), _measure_characteristics(curator, snapshot)]
        rows += [create_notice(COHORT_NOTES, "earlier_snapshot")] if site_round.is_borrowed else []
    return NoiseGate(noisy_round.accountant, site_round.snapshot_id, header).release_rows(rows)
