"""One round at the coordinator: read the results, and write the next request or the report."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from omop_topics.common.errors import UserError, format_valid_choices
from omop_topics.common.files import write_file
from omop_topics.common.progress import log_message, log_warning, track_progress
from omop_topics.common.text_formatting import format_list, quote_arguments
from omop_topics.common.version import __version__
from omop_topics.coordinator.analysis import CoordinatorContext, CoordinatorRegistry
from omop_topics.coordinator.inbox import ResultsByRound, read_inbox
from omop_topics.exchange.archive import Archive, build_archive, read_archive
from omop_topics.exchange.common_tables import SKIPPED
from omop_topics.exchange.manifest import Manifest
from omop_topics.exchange.policy import DisclosurePolicy
from omop_topics.exchange.tables import Table
from omop_topics.reporting.blocks import Section
from omop_topics.study.study_file import Study
lazy from omop_topics.coordinator.methods_section import build_methods_section
lazy from omop_topics.coordinator.model_files import encode_model_files
lazy from omop_topics.coordinator.site_summary import compute_site_summary
lazy from omop_topics.coordinator.sites_section import build_sites_section
lazy from omop_topics.reporting.report import write_report


@dataclass(frozen=True)
class Exchange:
    """The results and requests of a study so far."""

    study: Study
    results: ResultsByRound
    requests: dict[int, Archive]
    registry: CoordinatorRegistry

    @classmethod
    def from_archives(
        cls, study: Study, results: ResultsByRound, requests: dict[int, Archive], registry: CoordinatorRegistry
    ) -> Exchange:
        """Return an Exchange in format 1 if any round-1 result is, because that site may read no other format."""
        is_format_1 = any(result.manifest.format_version == 1 for result in results[1].values())
        return cls(study.to_format_1() if is_format_1 else study, results, requests, registry)

    def create_context(self, analysis: str | None = None) -> CoordinatorContext[Any]:
        """Return a context with only the rounds that `analysis` takes part in, or with all rounds if it is None."""
        settings = self.study.analyses[analysis] if analysis else None
        last_round = (settings or self.study).round_count
        results = {
            round_number: site_results
            for round_number, site_results in self.results.items()
            if round_number <= last_round
        }
        requests = {
            round_number: request for round_number, request in self.requests.items() if round_number <= last_round
        }
        return CoordinatorContext(self.study.settings, settings, self.study.path.parent, results, requests)

    def has_results(self, analysis: str) -> bool:
        """Return whether any site ran `analysis` in round 1."""
        skipped_rows = self.create_context().concat_site_tables(SKIPPED).to_pylist()
        return len({row["site"] for row in skipped_rows if row["analysis"] == analysis}) < len(self.results[1])


def build_request(exchange: Exchange, software_version: str = __version__) -> tuple[Archive, bytes]:
    study, round_number = exchange.study, max(exchange.results) + 1
    tables: dict[Table, pa.Table] = {}
    for name in filter(exchange.has_results, study.get_active_analyses(round_number)):
        with track_progress(f"Request for round {round_number}: {name}"):
            tables.update(exchange.registry[name].load_analysis().build_request(exchange.create_context(name)).items())
    manifest = Manifest(
        format_version=study.format_version,
        software_version=software_version,
        kind="request",
        study=study.settings.name,
        fingerprint=study.fingerprint,
        round=round_number,
        rule=DisclosurePolicy(min_cell_count=study.settings.min_cell_count),
        basis={
            site: tuple(site_results[site].digest for site_results in exchange.results.values() if site in site_results)
            for site in exchange.results[1]
        },
    )
    return build_archive(f"request.round{round_number}.zip", manifest, tables)


def _resolve_answered_request(exchange: Exchange, round_number: int, available_requests: Iterable[Archive]) -> Archive:
    """Return the request that the results of `round_number` answer, from `available_requests` or rebuilt."""
    round_results = exchange.results[round_number]
    sites_by_request: dict[str | None, list[str]] = {}
    for site, result in round_results.items():
        sites_by_request.setdefault(result.manifest.answers, []).append(site)
    if len(sites_by_request) > 1:
        groups = "; ".join(", ".join(sites) for sites in sites_by_request.values())
        raise UserError(
            f"The round-{round_number} results answer different requests ({groups}). Remove those that "
            "answer a withdrawn request, and ask their sites to run the current one."
        )
    manifest = next(iter(round_results.values())).manifest
    basis: ResultsByRound = {}
    for earlier_round in range(1, round_number):
        site_results = exchange.results.get(earlier_round, {})
        basis[earlier_round] = {
            site: site_results[site]
            for site in site_results
            if site_results[site].digest in manifest.basis.get(site, ())
        }
    for site, digests in manifest.basis.items():
        if len(digests) != sum(site in site_results for site_results in basis.values()):
            raise UserError(
                f"The round-{round_number} results answer a request built on a result from {site} that is not in "
                f"the inbox. Restore that file, or remove the round-{round_number} results to issue a new request."
            )
    request = next((request for request in available_requests if request.digest == manifest.answers), None)
    if request is None and all(basis.values()):
        earlier = Exchange.from_archives(exchange.study, basis, exchange.requests, exchange.registry)
        # The digest covers the version that built the request, which may have been a site's and not this one.
        versions = dict.fromkeys([__version__, *(result.manifest.software_version for result in basis[1].values())])
        rebuilt_requests = (build_request(earlier, version)[0] for version in versions)
        request = next((request for request in rebuilt_requests if request.digest == manifest.answers), None)
    if request is None or request.digest != manifest.answers:
        raise UserError(f"Put the request.round{round_number}.zip that the sites answered in the inbox, and run again.")
    return request


def _write_request(exchange: Exchange, output_directory: Path) -> Path:
    request, content = build_request(exchange)
    path = output_directory / request.file_name
    if path.exists() and (previous_request := read_archive(path)).digest != request.digest:
        backup_path = write_file(path.with_suffix(f".earlier-{previous_request.digest[:8]}.zip"), path.read_bytes())
        log_warning(
            f"The inbox has changed, so {path.name} is new. All sites must answer the same request: if the earlier "
            f"one was already sent, send late sites {backup_path.name} instead."
        )
    return write_file(path, content)


def _build_sections(exchange: Exchange, include_models: bool) -> Iterator[Section]:
    study = exchange.study
    summary = compute_site_summary(exchange.create_context())
    yield replace(build_sites_section(summary), tables=summary.tables)
    sections = {}
    for name in filter(exchange.has_results, study.analyses):
        with track_progress(f"Pooling {name}"):
            registration, context = exchange.registry[name], exchange.create_context(name)
            results = registration.load_analysis().compute_results(context)
            section = replace(registration.load_report().build_section(results), tables=results.tables)
            if include_models and registration.load_model_export:
                models = registration.load_model_export().export_models(context, results)
                section = replace(section, encode_files=partial(encode_model_files, study, name, context, models))
        sections[name] = section
        yield section
    yield build_methods_section(study, summary, sections)


def write_study_report(
    exchange: Exchange, output_directory: Path, subtitle: str = "", *, include_models: bool = True
) -> Path:
    """Pool the results, write the report with its tables, figures and model files, and return its path."""
    study = exchange.study
    subtitle = subtitle or f"Study {study.fingerprint[:12]}, reported by omop-topics {__version__}"
    with track_progress("Writing the report"):
        return write_report(output_directory, study.settings.name, subtitle, _build_sections(exchange, include_models))


def _get_expected_sites(study: Study, results: ResultsByRound, round_number: int) -> list[str]:
    return sorted(study.settings.sites if round_number == 1 else results.get(round_number - 1, {}))


def run_round(
    study: Study, inbox_directory: Path, output_directory: Path, without: Iterable[str], registry: CoordinatorRegistry
) -> Path:
    """Write the next request or the report, and return its path. `without` names sites not to wait for."""
    inbox = read_inbox(study, inbox_directory)
    results = inbox.results
    if not results:
        raise UserError(f"{inbox_directory} has no result yet. Put the sites' <site>.round1.zip files in it.")
    latest_round, known_sites = max(results), {*study.settings.sites, *results[1]}
    excluded_sites = {without} if isinstance(without, str) else set(without)
    for site in sorted(excluded_sites - known_sites):
        raise UserError(f"No site is named {site!r}. {format_valid_choices(site, known_sites)}")
    missing_sites = [
        site
        for site in _get_expected_sites(study, results, latest_round)
        if site not in {*results[latest_round], *excluded_sites}
    ]
    if missing_sites:
        flags = quote_arguments(*(argument for site in missing_sites for argument in ("--without", site)))
        raise UserError(
            f"Round {latest_round} is waiting for {', '.join(missing_sites)}. Run again when the results are in "
            f"the inbox, or continue with {flags}"
        )
    for round_number, site_results in results.items():
        log_message(f"Round {round_number}: using the results of {format_list(list(site_results))}.")
    exchange = Exchange.from_archives(study, results, {}, registry)
    written_requests = [read_archive(path) for path in sorted(output_directory.glob("request.round*.zip"))]
    for round_number in range(2, latest_round + 1):
        if round_number not in results:
            raise UserError(
                f"{inbox_directory} has no result from round {round_number}. Keep every round's results in it."
            )
        exchange.requests[round_number] = _resolve_answered_request(
            exchange, round_number, inbox.requests + written_requests
        )
    return (
        _write_request(exchange, output_directory)
        if latest_round < study.round_count
        else write_study_report(exchange, output_directory)
    )
