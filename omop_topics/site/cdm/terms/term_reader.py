"""Conversion of a record key to its terms. It runs once per distinct key, not per row."""

import re
from collections import Counter, defaultdict
from functools import cached_property, lru_cache
from typing import NamedTuple

from omop_topics.common.errors import UserError
from omop_topics.site.cdm.clinical.abnormal_results import DIRECTIONS
from omop_topics.site.cdm.cohort.concept_sets import build_in_condition, resolve_members
from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.snapshot import Snapshot
from omop_topics.site.cdm.terms.term_rule import ExclusionReason, TermRule
from omop_topics.vocabulary.concept_set import ConceptSet, Members
from omop_topics.vocabulary.icd import get_icd_parents, get_icd_revision
from omop_topics.vocabulary.phecodes import PhecodeMap, get_phecode_parents
from omop_topics.vocabulary.source_codes import (
    MAX_CACHED_KEY_COUNT,
    AmbiguousCodeError,
    Code,
    CodeConventions,
    CodeReader,
)
from omop_topics.vocabulary.terms import PHECODE, format_code_term, is_local_concept
from omop_topics.vocabulary.vocabularies import is_one_of

_CDM_DOMAINS = {
    "condition_occurrence": "Condition",
    "drug_exposure": "Drug",
    "procedure_occurrence": "Procedure",
    "measurement": "Measurement",
    "observation": "Observation",
}
_ROUTES = {
    4132161: "oral",
    4142048: "subcutaneous",
    4167540: "enteral",
    4171047: "intravenous",
    4263689: "topical",
    4290759: "rectal",
    4302612: "intramuscular",
}


class RecordKey(NamedTuple):
    concept_id: int
    source_concept_id: int
    source_value: str | None
    detail: int
    """A drug's route, a result's direction, or the inferred ICD revision of a diagnosis."""


type TermNames = dict[str, str | None]
"""Maps each term to its name, or to None if that is unknown."""


def _describe_phecode(phecode: str, codes: list[Code]) -> str:
    """Return a name for `phecode` from that of the most general of its named `codes`."""
    words_by_name = {str(code.name): set(re.findall(r"\w+", str(code.name).casefold())) for code in codes}
    word_counts = Counter(word for words in words_by_name.values() for word in words)

    def get_priority(code: Code) -> tuple[bool, bool, float, str]:
        words = words_by_name[str(code.name)]
        # Phecodes 1.2 are numbered after the ICD-9 category of their main codes.
        is_same_category = code.code.partition(".")[0] == phecode.partition(".")[0]
        mean_count = sum(word_counts[word] for word in words) / max(len(words), 1)
        return is_same_category, "unspecified" in words, mean_count, str(code.name)

    name = str(max(codes, key=get_priority).name)
    return name if len(words_by_name) == 1 else f"{name}, and related codes"


def create_code_reader(snapshot: Snapshot, table: str, phecodes: PhecodeMap | None) -> CodeReader:
    """Return a reader with the declared conventions, which the caller may change. Its caches are shared."""
    site, domain = snapshot.site, _CDM_DOMAINS.get(table, "")
    conventions = CodeConventions(site.icd_editions, table in site.serial_number_tables)
    reader = snapshot.get_shared(
        ("code reader", domain, phecodes and phecodes.content_hash),
        lambda: CodeReader(snapshot.concepts, snapshot.study.shared_vocabularies, phecodes, domain, conventions),
    )
    return reader.copy_with_conventions(conventions)


class TermReader:
    """It reads only the shared tables, so all partitions use one reader and its cache."""

    def __init__(
        self, snapshot: Snapshot, rule: TermRule, phecodes: PhecodeMap | None, code_reader: CodeReader | None = None
    ) -> None:
        self._rule, self._phecodes = rule, phecodes
        self.code_reader = code_reader or create_code_reader(snapshot, rule.table, phecodes)
        self.concepts = snapshot.concepts
        self._study = snapshot.study
        self._member_ids = {
            members: resolve_members(snapshot.db, members)
            for concept_set in rule.filters
            for members in (concept_set.included, concept_set.excluded)
        }
        self._ancestors = self._read_ancestors(snapshot.db)
        self.read_terms = lru_cache(MAX_CACHED_KEY_COUNT)(self._read_terms)

    @cached_property
    def _code_names(self) -> TermNames:
        codes = (self.code_reader.get_concept_code(concept_id) for concept_id in self.concepts)
        return {
            format_code_term(code.vocabulary, code.code): code.name for code in codes if code and code.is_releasable
        }

    @cached_property
    def _phecode_names(self) -> TermNames:
        """For each phecode, a name from the shared vocabularies' codes that map to it."""
        codes_by_term = defaultdict(list)
        for code in self.code_reader.list_known_codes():
            terms = self._get_phecode_terms([code])
            if code.name and not isinstance(terms, ExclusionReason):
                for term in terms:
                    codes_by_term[term].append(code)
        return {term: _describe_phecode(term.partition(":")[2], codes) for term, codes in codes_by_term.items()}

    def _read_terms(self, key: RecordKey) -> TermNames | ExclusionReason:
        """Return the terms of the rows that have `key`, or the reason why they have none."""
        rule = self._rule
        codes, is_ambiguous = [], False
        try:
            codes = self._get_source_codes(key) if rule.reads_codes else []
        except AmbiguousCodeError:
            concept_code = self.code_reader.get_concept_code(key.source_concept_id)
            codes, is_ambiguous = [concept_code] if concept_code else [], True
        if rule.exclude and self._is_in_concept_set(rule.exclude, key, codes):
            return ExclusionReason.CONCEPT_SET
        if rule.include and not self._is_in_concept_set(rule.include, key, codes):
            return ExclusionReason.CONCEPT_SET
        if rule.level == "member":
            return {"member": None}
        if rule.level == "standard":
            terms = self._get_standard_terms(key.concept_id)
        elif rule.level == "source":
            terms = self._get_source_terms(codes)
        else:
            terms = self._get_phecode_terms(codes)
        if isinstance(terms, ExclusionReason):
            return ExclusionReason.AMBIGUOUS_CODE if is_ambiguous and rule.level != "standard" else terms
        if self._study.is_private:
            terms = {term: self._get_vocabulary_name(term, name) for term, name in terms.items()}
        return self._append_detail(terms, key.detail)

    def _get_vocabulary_name(self, term: str, name: str | None) -> str | None:
        """Return a name for `term` that does not depend on which concepts other people's rows caused to be fetched."""
        vocabulary = term.partition(":")[0]
        # The shared vocabularies are fetched in full only for source values, which NOTE_NLP does not have.
        is_fetched = self._rule.reads_codes and self._rule.domain != "notes"
        if self._rule.level == "phecode":
            return name or (self._phecode_names.get(term) if is_fetched else None)
        if is_fetched and is_one_of(vocabulary, self._study.shared_vocabularies):
            return self._code_names.get(term)
        if self._rule.parents and get_icd_revision(vocabulary):
            return None
        # Selecting one of two names would reveal which concepts the site's rows have.
        if vocabulary != term and self._code_names.get(term, name) != name:
            raise UserError(
                f"Two concepts of {self._rule.table.upper()} have the same vocabulary_id and concept_code, but "
                "different names. Give them one concept_name, or distinct codes, in CONCEPT."
            )
        return name

    def _get_source_codes(self, key: RecordKey) -> list[Code]:
        concept_code = self.code_reader.get_concept_code(key.source_concept_id)
        # An ETL may copy the standard concept into source_concept_id, and leave the ICD code in the source value.
        prefers_value = not is_local_concept(key.source_concept_id)
        if (
            concept_code
            and concept_code.is_releasable
            and not prefers_value
            and self._rule.level == "source"
            and not self._rule.filters
        ):
            return [concept_code]
        value_codes = self.code_reader.parse_source_value(key.source_concept_id, key.source_value, key.detail)
        if (
            concept_code
            and prefers_value
            and any(code.is_releasable and get_icd_revision(code.vocabulary) for code in value_codes)
        ):
            return [*(code for code in value_codes if get_icd_revision(code.vocabulary)), concept_code]
        return [concept_code, *value_codes] if concept_code else value_codes

    def _is_in_concept_set(self, concepts: ConceptSet, key: RecordKey, codes: list[Code]) -> bool:
        def is_member(members: Members) -> bool:
            ids = self._member_ids[members]
            matches_id = key.concept_id in ids or key.source_concept_id in ids
            return matches_id or any(members.contains_code(code.vocabulary, code.code) for code in codes)

        return is_member(concepts.included) and not is_member(concepts.excluded)

    def _get_standard_terms(self, concept_id: int) -> TermNames | ExclusionReason:
        if concept_id == 0:
            return ExclusionReason.NO_CONCEPT
        target_ids = self._roll_up_concept(concept_id)
        parents = [
            ancestor
            for term_id in target_ids
            for ancestor, levels in self._ancestors[term_id]
            if levels <= self._rule.parents
        ]
        terms: TermNames = {}
        for term_id in (*target_ids, *parents):
            code = self.code_reader.get_concept_code(term_id)
            if not is_local_concept(term_id):
                terms[str(term_id)] = self.concepts[term_id].name or None if term_id in self.concepts else None
            elif code and code.is_releasable:
                terms[format_code_term(code.vocabulary, code.code)] = code.name
        return terms or ExclusionReason.NOT_SHARED

    def _roll_up_concept(self, concept_id: int) -> list[int]:
        lineage = [(concept_id, 0), *self._ancestors[concept_id]]
        if self._rule.roll_up_to:
            targets = [
                (ancestor, levels) for ancestor, levels in lineage if ancestor in self._rule.roll_up_to.included.ids
            ]
            if targets:
                min_levels = min(levels for _, levels in targets)
                return [ancestor for ancestor, levels in targets if levels == min_levels]
        if self._rule.ingredients:
            ancestors = ((ancestor, self.concepts.get(ancestor)) for ancestor, _ in lineage)
            return [
                ancestor for ancestor, concept in ancestors if concept and concept.concept_class == "Ingredient"
            ] or [concept_id]
        return [concept_id]

    def _read_ancestors(self, db: Database) -> dict[int, list[tuple[int, int]]]:
        """Return the (ancestor id, levels of separation) pairs that the rule can use, by descendant id."""
        rule = self._rule
        ancestors: dict[int, list[tuple[int, int]]] = defaultdict(list)
        if rule.requirements.rollup_tables:
            targets = build_in_condition("ancestor_id", rule.roll_up_to.included.ids if rule.roll_up_to else ())
            ingredients = "ancestor_id IN (SELECT concept_id FROM concept WHERE concept_class_id = 'Ingredient')"
            for descendant, ancestor, levels in db.execute(f"""
                SELECT descendant_id, ancestor_id, greatest(min(levels), 1) AS distance FROM concept_ancestor
                WHERE ancestor_id <> descendant_id AND ancestor_id <> 0 GROUP BY ALL
                HAVING distance <= {rule.parents} OR {targets} OR ({rule.ingredients} AND {ingredients})
            """).fetchall():
                ancestors[descendant].append((ancestor, levels))
        return ancestors

    def _get_source_terms(self, codes: list[Code]) -> TermNames | ExclusionReason:
        releasable_codes = [code for code in codes if code.is_releasable]
        if not releasable_codes:
            return ExclusionReason.NOT_SHARED if any(code.name for code in codes) else ExclusionReason.UNKNOWN_CODE
        # Only the first vocabulary is used, so that a diagnosis coded in two counts once.
        terms: TermNames = {}
        for code in releasable_codes:
            if code.vocabulary == releasable_codes[0].vocabulary:
                parents = get_icd_parents(code.code)[: self._rule.parents] if get_icd_revision(code.vocabulary) else []
                parent_terms = (format_code_term(code.vocabulary, parent) for parent in parents)
                terms |= {term: self._code_names.get(term) for term in parent_terms}
                terms[format_code_term(code.vocabulary, code.code)] = code.name
        return terms

    def _get_phecode_terms(self, codes: list[Code]) -> TermNames | ExclusionReason:
        assert self._phecodes is not None
        diagnoses = [(revision, code.code) for code in codes if (revision := get_icd_revision(code.vocabulary))]
        if not diagnoses:
            return ExclusionReason.UNKNOWN_CODE
        terms = {
            format_code_term(PHECODE, term_code): self._phecodes.get_name(term_code)
            for diagnosis in diagnoses
            for phecode in self._phecodes.get_phecodes(*diagnosis)
            for term_code in (phecode, *get_phecode_parents(phecode)[: self._rule.parents])
        }
        return terms or ExclusionReason.NO_PHECODE

    def _append_detail(self, terms: TermNames, detail: int) -> TermNames:
        if self._rule.domain == "measurements":
            suffix = label = DIRECTIONS[detail]
        elif self._rule.routes and detail != 0 and not is_local_concept(detail):
            route = self.concepts.get(detail)
            suffix, label = (
                f"route:{detail}",
                route.name.lower() if route else _ROUTES.get(detail, f"route {detail}"),
            )
        else:
            return terms
        return {f"{term}|{suffix}": f"{name} ({label})" if name else None for term, name in terms.items()}
