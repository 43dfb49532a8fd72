"""A site's record of its releases and their populations, and the differencing check between releases."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import ArrayLike
from platformdirs import user_data_path

from omop_topics.common.errors import UserError
from omop_topics.common.settings_types import normalize_site_name
from omop_topics.exchange.archive import Archive, read_archive
from omop_topics.site.disclosure.aggregates import Population
from omop_topics.site.disclosure.charges import Charge, Run
from omop_topics.site.disclosure.data_hashes import DataHashes, UInt64Array
from omop_topics.site.disclosure.differencing import (
    KeyedData,
    PersonHasher,
    count_unmatched_records,
    find_changed_people,
    find_moved_people,
)
from omop_topics.site.disclosure.ledger_store import LedgerEntry, LedgerStore, get_key_id
from omop_topics.study.settings import SiteSettings

_LOCATION_OPTIONS = ("host", "dbname", "database", "catalog")


class Conflict(NamedTuple):
    """A population that differs from one in `entry` by at least one person, but fewer than the minimum cell count."""

    population: Population
    entry: LedgerEntry
    input_name: str | None
    """The input whose data differs, or None if the people do."""


class _Difference(NamedTuple):
    entry: LedgerEntry
    input_name: str | None
    people: UInt64Array
    person_count: int
    """It and `people` are truncated at the threshold of the comparison."""


def get_cdm_location(site: SiteSettings) -> str:
    """Return a digest of where the CDM is. The account, driver, port and URL options do not affect it."""
    location = site.cdm
    options = [str(site.connect[key]) for key in _LOCATION_OPTIONS if key in site.connect]
    if "://" in location:
        url = urlsplit("//" + location.partition("://")[2].partition("?")[0].rpartition("@")[2])
        location = f"{url.hostname}{url.path.rstrip('/')}"
    else:
        location = str(Path(location).resolve())
    return hashlib.sha256(" ".join([location, *options, site.cdm_schema or ""]).casefold().encode()).hexdigest()[:32]


class Ledger:
    """The site's entries in `ledger_dir`, which all kits share.

    The work directory keeps a copy of its own entries, so it can move to another machine or account. Format 1 had
    only that copy.
    """

    def __init__(self, site: SiteSettings) -> None:
        self.directory = site.ledger_dir or user_data_path("omop-topics", appauthor=False) / "ledger"
        self._site = site
        self._store = LedgerStore(self.directory)
        self._work_directory = site.work_dir / site.name
        self._hashers: dict[bytes, PersonHasher] = {}
        self.acquire_lock = self._store.acquire_lock
        self.charges = self._store.charges
        self._import_work_directory()

    @cached_property
    def cdm_location(self) -> str:
        return get_cdm_location(self._site)

    def _import_work_directory(self) -> None:
        """Copy the entries of the site's work directory that `ledger_dir` lacks."""
        directories = [path.parents[1] for path in self._site.work_dir.glob("*/ledger/releases")]
        site_directories = [
            path for path in directories if normalize_site_name(path.name) == normalize_site_name(self._site.name)
        ]
        # Format 1 recorded no CDM, so the only site in a work_dir is taken to be this one under an earlier name.
        for directory in site_directories or (directories if len(directories) == 1 else []):
            source = LedgerStore(directory / "ledger")
            with self.acquire_lock():
                for entry in source.read_entries():
                    self._store.copy_entry(
                        entry, source, site=directory.name, cdm_location=self.cdm_location, work_directory=directory
                    )

    def _select_linked[T](self, records: Sequence[T], get_owner: Callable[[T], LedgerEntry | Run]) -> list[T]:
        """Return the records that are linked to this site by name or CDM location, directly or indirectly."""

        def get_identity(owner: LedgerEntry | Run) -> frozenset[str]:
            return frozenset({normalize_site_name(owner.site), owner.cdm_location})

        identities = set(map(get_identity, self._store.read_entries()))
        linked, previous_count = {normalize_site_name(self._site.name), self.cdm_location}, 0
        while len(linked) > previous_count:
            previous_count = len(linked)
            linked = linked.union(*(identity for identity in identities if identity & linked))
        return [record for record in records if get_identity(get_owner(record)) & linked]

    def read_entries(self) -> list[LedgerEntry]:
        """Return the site's entries, oldest first."""
        return self._select_linked(self._store.read_entries(), lambda entry: entry)

    def read_charges(self) -> list[Charge]:
        """Return the site's charges. Raises UserError if one that a release used is missing."""
        charges = self._select_linked(self.charges.read_charges(), lambda charge: charge.run)
        released_ids = {charge_id for entry in self.read_entries() for charge_id in entry.charge_ids}
        if released_ids - {charge.id for charge in charges}:
            raise UserError(f"Files are missing from {self.directory / 'charges'}. Restore them from a backup.")
        return charges

    def read_result(self, entry: LedgerEntry) -> Archive:
        return read_archive(self._store.get_result_path(entry))

    def _get_hasher(self, key_id: str) -> PersonHasher:
        key = self._store.read_key(key_id)
        if key not in self._hashers:
            self._hashers[key] = PersonHasher(key)
        return self._hashers[key]

    def _hash_people(self, person_ids: ArrayLike, key_id: str) -> UInt64Array:
        """Return the sorted, distinct hashes of `person_ids`."""
        people = np.sort(self._get_hasher(key_id).hash_ids(np.asarray(person_ids, np.int64)))
        is_repeated = people[1:] == people[:-1]
        return people[np.append(True, ~is_repeated)] if is_repeated.any() else people

    def _build_keyed_data(self, data: DataHashes, key_id: str) -> KeyedData:
        people, order = self._get_hasher(key_id).sort_hashes(data.person_ids)
        return KeyedData(people, np.asarray(data.hashes).astype(np.uint32, copy=False)[order])

    def was_released(self, population: Population, entry: LedgerEntry) -> bool:
        """Return whether `entry` describes exactly these people, with the same data, under the same label."""
        if population.label not in entry.populations:
            return False
        differences = self._compare_population(population, entry, population.label, threshold=1)
        return not any(difference.person_count for difference in differences)

    def _compare_population(
        self, population: Population, entry: LedgerEntry, label: str, threshold: int
    ) -> Iterator[_Difference]:
        """Yield the difference in membership from `entry`'s population `label`, then one for each common input."""
        people = self._hash_people(population.person_ids, entry.key_id)
        earlier_people = self._store.read_array(entry.populations[label])
        moved_people = find_moved_people(people, earlier_people, threshold)
        yield _Difference(entry, None, moved_people, len(moved_people))
        if abs(len(people) - len(earlier_people)) >= threshold:
            return
        for data in population.data:
            if names := (entry.data or {}).get(label, {}).get(data.name):
                current = self._build_keyed_data(data, entry.key_id)
                # Files are named by their content, and an input usually has all the population's people.
                has_all_people = names[0] == entry.populations[label]
                earlier = KeyedData(
                    earlier_people if has_all_people else self._store.read_array(names[0]),
                    self._store.read_array(names[1]),
                )
                changed_people = find_changed_people(people, current, earlier, threshold)
                changed_people = np.union1d(moved_people, changed_people)[:threshold]
                unmatched_count = None
                if len(changed_people) >= threshold:
                    unmatched_count = count_unmatched_records(
                        current.select_hashes(people), earlier.select_hashes(earlier_people)
                    )
                if unmatched_count and unmatched_count < threshold:
                    yield _Difference(entry, data.name, changed_people[:0], unmatched_count)
                else:
                    yield _Difference(entry, data.name, changed_people, len(changed_people))

    def _find_differences(
        self, population: Population, entries: Sequence[LedgerEntry], min_cell_count: int
    ) -> Iterator[_Difference]:
        compared_contents = set()
        for entry in entries:
            for label, name in entry.populations.items():
                contents = (name, repr((entry.data or {}).get(label)), entry.min_cell_count, entry.snapshot)
                if label.partition(":")[0] == population.kind and contents not in compared_contents:
                    compared_contents.add(contents)
                    yield from self._compare_population(
                        population, entry, label, max(entry.min_cell_count, min_cell_count)
                    )

    def find_conflicts(self, populations: Sequence[Population], min_cell_count: int) -> list[Conflict]:
        """Return the populations that must not be released, each with the latest entry that it conflicts with.

        An input that is identical to an earlier release reveals nothing new, and never conflicts. An optional
        population loses that status if few people differ in the release as a whole, since the pattern of
        suppression would then describe those people.
        """
        entries, conflicts = self.read_entries()[::-1], []
        changed_people: dict[tuple[str, str], UInt64Array] = {}
        for population in populations:
            differences = list(self._find_differences(population, entries, min_cell_count))
            repeated_inputs = {difference.input_name for difference in differences if not difference.person_count}
            small_differences = []
            for entry, input_name, people, person_count in differences:
                threshold = max(entry.min_cell_count, min_cell_count)
                if population.label in entry.populations:
                    previous_people = changed_people.get((entry.snapshot, entry.key_id), people[:0])
                    changed_people[entry.snapshot, entry.key_id] = np.union1d(previous_people, people)
                if input_name not in repeated_inputs and person_count < threshold:
                    small_differences.append(Conflict(population, entry, input_name))
            conflicts += small_differences[:1]
        for index, (population, entry, input_name) in enumerate(conflicts):
            if len(changed_people.get((entry.snapshot, entry.key_id), ())) < min_cell_count:
                conflicts[index] = Conflict(replace(population, is_optional=False), entry, input_name)
        return conflicts

    def record_release(
        self,
        result: Archive,
        content: bytes,
        snapshot: str,
        populations: Sequence[Population],
        charge_ids: Sequence[str] = (),
    ) -> None:
        """Add an entry with a copy of the result file. Recording the same release again changes nothing."""
        key, write_array = self._store.read_key(), self._store.write_array
        data: dict[str, dict[str, tuple[str, str]]] = {}
        names_by_input: dict[int, tuple[str, str]] = {}
        for population in populations:
            for hashes in population.data:
                if id(hashes) not in names_by_input:
                    keyed = self._build_keyed_data(hashes, "")
                    names_by_input[id(hashes)] = write_array(keyed.people), write_array(keyed.hashes)
                data.setdefault(population.label, {})[hashes.name] = names_by_input[id(hashes)]
        entry = LedgerEntry(
            time=datetime.now(UTC),
            study=result.manifest.study,
            fingerprint=result.manifest.fingerprint,
            round=result.manifest.round,
            snapshot=snapshot,
            digest=result.digest,
            sha256=hashlib.sha256(content).hexdigest(),
            answers=result.manifest.answers,
            min_cell_count=result.manifest.rule.min_cell_count,
            populations={
                population.label: write_array(self._hash_people(population.person_ids, ""))
                for population in populations
            },
            data=data,
            site=self._site.name,
            cdm_location=self.cdm_location,
            work_directory=self._work_directory,
            key_id=get_key_id(key),
            privacy=result.manifest.privacy,
            charge_ids=tuple(charge_ids),
        )
        self._store.write_entry(entry, key, content)
        LedgerStore(self._work_directory / "ledger").copy_entry(entry, self._store)


@dataclass(frozen=True)
class PreviousRelease:
    """The site's result that a request follows."""

    ledger: Ledger
    entry: LedgerEntry

    def has_population(self, population: Population) -> bool:
        """Return whether that result described exactly this population, with the same data."""
        return self.ledger.was_released(population, self.entry)
