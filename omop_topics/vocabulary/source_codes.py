"""Resolution of a row's source code, from its source concept or else from its source value."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from copy import copy
from functools import cache, lru_cache
from itertools import chain
from typing import NamedTuple, Self

from omop_topics.vocabulary.icd import (
    format_dotted_icd,
    get_icd_parents,
    get_icd_revision,
    is_valid_icd9_category,
    normalize_icd_code,
    strip_icd_filler,
)
from omop_topics.vocabulary.numeric_codes import has_lost_zeros, select_numeric_codes
from omop_topics.vocabulary.phecodes import PhecodeMap
from omop_topics.vocabulary.terms import index_vocabulary_names, is_local_concept, normalize_vocabulary
from omop_topics.vocabulary.vocabularies import is_one_of

MAX_CACHED_KEY_COUNT = 200_000
"""Source values can be free text, so caches by value are bounded."""
_DEFAULT_VOCABULARIES = {9: "ICD9CM", 10: "ICD10CM"}
_MIN_NUMERIC_VALUE_COUNT = 50
_MIN_COMPLETE_LIST_SIZE = 3000
_ICD_REVISIONS = frozenset(_DEFAULT_VOCABULARIES)
_PREFIXED_CODE = re.compile(r"ICD[-_ ]?(9|10)(?:[-_ ]?CM)?\s*[:_ ]\s*(.+)", re.IGNORECASE)


class Concept(NamedTuple):
    name: str
    vocabulary: str
    code: str
    concept_class: str
    domain: str


class Code(NamedTuple):
    vocabulary: str
    code: str
    name: str | None
    is_releasable: bool
    """Whether the code is public, or a known code of a shared vocabulary. No other code may become a term."""


class CodeConventions(NamedTuple):
    editions: tuple[str, ...] = ()
    """The declared ICD vocabularies. They take precedence over `vocabulary_counts`."""
    has_serial_numbers: bool = False
    vocabulary_counts: Mapping[str, int] = frozendict()
    """The number of the site's distinct codes that each vocabulary lists."""


class AmbiguousCodeError(Exception):
    """A source value is a valid code in both ICD-9 and ICD-10."""


def parse_icd_candidates(text: str) -> dict[int, str]:
    """Return the dotted ICD diagnosis code of `text` in each revision whose syntax it matches."""
    revisions = _ICD_REVISIONS
    if prefixed := _PREFIXED_CODE.fullmatch(text.strip()):
        revisions, text = frozenset({int(prefixed[1])}), prefixed[2]
    candidates = {revision: code for revision in revisions if (code := format_dotted_icd(text, revision))}
    if not is_valid_icd9_category(candidates.get(9, "")):
        del candidates[9]
    # ICD-10's V codes are four characters long, or seven where they are billed.
    if len(candidates) == 2 and re.fullmatch(r"V\d{4}", normalize_icd_code(text)):
        del candidates[10]
    return candidates


class CodeReader:
    def __init__(
        self,
        concepts: Mapping[int, Concept],
        shared_vocabularies: Iterable[str],
        phecodes: PhecodeMap | None,
        domain: str,
        conventions: CodeConventions,
    ) -> None:
        self._concepts, self._phecodes, self._domain = concepts, phecodes, domain
        self._is_diagnosis_domain = domain == "Condition"
        self._shared_names = index_vocabulary_names(shared_vocabularies)
        self.conventions = conventions
        # These do not depend on the conventions, so copies share their results.
        self._get_known_codes = cache(self._index_known_codes)
        self.get_concept_code = cache(self._read_concept_code)
        self._parse_diagnoses = lru_cache(MAX_CACHED_KEY_COUNT)(self._parse_value)

    def copy_with_conventions(self, conventions: CodeConventions) -> Self:
        reader = copy(self)
        reader.conventions = conventions
        return reader

    @property
    def _known_codes(self) -> dict[tuple[int | None, str], list[Code]]:
        """The shared vocabularies' codes for this domain, by ICD revision and code."""
        return self._get_known_codes()

    def _index_known_codes(self) -> dict[tuple[int | None, str], list[Code]]:
        codes_by_key = defaultdict(list)
        for concept_id, concept in sorted(self._concepts.items()):
            revision = get_icd_revision(concept.vocabulary)
            # A drug's local code 3893 must not be read as procedure 38.93.
            is_in_domain = self._is_diagnosis_domain if revision else concept.domain == self._domain
            is_shared = normalize_vocabulary(concept.vocabulary) in self._shared_names
            if is_in_domain and is_shared and (code := self.get_concept_code(concept_id)):
                codes_by_key[revision, code.code if revision else _normalize_code(code.code)].append(code)
        return dict(codes_by_key)

    def list_known_codes(self) -> list[Code]:
        return [code for codes in self._known_codes.values() for code in codes]

    def _read_concept_code(self, concept_id: int) -> Code | None:
        concept = self._concepts.get(concept_id)
        if concept is None or not concept.code:
            return None
        shared_name = self._shared_names.get(normalize_vocabulary(concept.vocabulary))
        revision = get_icd_revision(concept.vocabulary)
        # Public vocabularies have no fillers, and J09.X is a real ICD10CM code.
        text = strip_icd_filler(concept.code) if is_local_concept(concept_id) else concept.code
        code = (format_dotted_icd(text, revision) if revision else None) or concept.code
        vocabulary = (shared_name or concept.vocabulary) if is_local_concept(concept_id) else concept.vocabulary
        return Code(vocabulary, code, concept.name or None, bool(shared_name) or not is_local_concept(concept_id))

    def requires_source_value(self, source_concept_id: int) -> bool:
        """Return whether the code depends on the source value. A diagnosis's non-ICD concept may have an ICD value."""
        code = self.get_concept_code(source_concept_id)
        if code is None or not code.is_releasable:
            return True
        return self._is_diagnosis_domain and not get_icd_revision(code.vocabulary)

    def _is_unlisted_public_concept(self, source_concept_id: int) -> bool:
        """Return whether the concept is public but not in CONCEPT, which implies that its source value is a code."""
        return (
            source_concept_id != 0
            and not is_local_concept(source_concept_id)
            and not self.get_concept_code(source_concept_id)
        )

    def _repeats_concept_code(self, source_concept_id: int, value: str | None) -> bool:
        """Return whether `value` is the code of its public non-ICD concept. Read's G20.. is not ICD-10's G20."""
        code = None if is_local_concept(source_concept_id) else self.get_concept_code(source_concept_id)
        if not (code and value):
            return False
        code_key, value_key = _normalize_code(code.code), _normalize_code(value)
        return code_key == value_key if value_key.isdecimal() else code_key.startswith(value_key)

    def _get_numeric_codes(self) -> dict[str, bool]:
        """Return the numeric codes of this domain, each with whether it is billable."""
        known_codes = self.list_known_codes()
        if self._is_diagnosis_domain:
            known_codes = [code for code in known_codes if get_icd_revision(code.vocabulary) == 9]
        codes = {code.code for code in known_codes}
        if self._phecodes and self._is_diagnosis_domain:
            codes |= {code for revision, code in self._phecodes.phecodes if revision == 9}
        categories = {parent for code in codes for parent in get_icd_parents(code)}
        categories |= {concept.code for concept in self._concepts.values() if "nonbill" in concept.concept_class}
        return {code: code not in categories for code in select_numeric_codes(codes)}

    def has_lost_zeros_in_values(self, values: set[str], column_values: set[str]) -> bool:
        """`values` are the numeric source values that are read, and `column_values` are all in their column."""
        width = 3 if self._is_diagnosis_domain else 0
        if self._is_diagnosis_domain:  # Longer numbers, such as SNOMED codes, are not ICD-9 codes.
            values = {value for value in values if len(value.partition(".")[0]) <= 5}
        return has_lost_zeros(values, column_values, self._get_numeric_codes(), width)

    def has_lost_zeros_in_concepts(self) -> bool:
        """Return whether the ICD-9 codes of this domain in CONCEPT were stored as numbers."""
        concepts = [
            concept
            for concept in self._concepts.values()
            if (get_icd_revision(concept.vocabulary) == 9 and self._is_diagnosis_domain)
            or (normalize_vocabulary(concept.vocabulary) == "icd9proc" and self._domain == "Procedure")
        ]
        codes = select_numeric_codes(concept.code for concept in concepts)
        # A concept class such as "5-dig billing code" gives the original length.
        return has_lost_zeros(codes, codes, {}, 3 if self._is_diagnosis_domain else 2) or any(
            concept.code in codes and len(normalize_icd_code(concept.code)) < int(length[1])
            for concept in concepts
            if (length := re.match(r"(\d)-dig", concept.concept_class))
        )

    def get_candidate_revisions(self, source_concept_id: int, value: str | None) -> frozenset[int]:
        """Return the ICD revisions to which a diagnosis could belong."""
        if (code := self.get_concept_code(source_concept_id)) and (revision := get_icd_revision(code.vocabulary)):
            return frozenset({revision})
        if self._repeats_concept_code(source_concept_id, value):
            return frozenset()
        return frozenset(revision for candidates in self._parse_diagnoses(value) for revision in candidates)

    def infer_code_conventions(self, source_pairs: Collection[tuple[int, str | None]]) -> CodeConventions:
        """Return `conventions`, completed from all of the site's (source concept, source value) pairs."""
        if not any(value for _, value in source_pairs):
            return self.conventions
        # Local serial numbers can coincide with ICD codes. If most numbers are not codes, none is read as one.
        numeric_values = {
            value.strip()
            for source_concept_id, value in source_pairs
            if value
            and value.strip().isdecimal()
            and not self._is_unlisted_public_concept(source_concept_id)
            and not self._repeats_concept_code(source_concept_id, value)
        }
        known_count = sum(
            bool(self._find_non_icd_code(number)) or self._is_known_code(9, format_dotted_icd(number, 9) or "")
            for number in numeric_values
        )
        known_codes = chain(self._known_codes, self._phecodes.phecodes if self._phecodes else ())
        has_complete_list = sum(code[:1].isdecimal() for _, code in known_codes) >= _MIN_COMPLETE_LIST_SIZE
        has_serial_numbers = self.conventions.has_serial_numbers or (
            has_complete_list
            and len(numeric_values) >= _MIN_NUMERIC_VALUE_COUNT
            and 2 * known_count < len(numeric_values)
        )
        # I10 is in every national ICD-10. The site's edition is the one that lists most of its codes.
        vocabulary_counts: Counter[str] = Counter()
        for source_concept_id, value in source_pairs:
            value_codes = [
                code
                for candidates in self._parse_diagnoses(value)
                for key in candidates.items()
                for code in self._known_codes.get(key, ())
            ]
            vocabulary_counts.update(
                {code.vocabulary for code in (self.get_concept_code(source_concept_id), *value_codes) if code}
            )
        return CodeConventions(self.conventions.editions, has_serial_numbers, frozendict(vocabulary_counts))

    def parse_source_value(self, source_concept_id: int, value: str | None, inferred_revision: int) -> list[Code]:
        """Return the codes in `value`. `inferred_revision` is the row's probable ICD revision, or 0 if unknown."""
        if self._repeats_concept_code(source_concept_id, value):
            return []
        has_public_concept = self._is_unlisted_public_concept(source_concept_id)
        if value is None or (
            self.conventions.has_serial_numbers and value.strip().isdecimal() and not has_public_concept
        ):
            return []
        diagnoses = [
            self._build_diagnosis_code(*self._select_candidate(candidates, inferred_revision), has_public_concept)
            for candidates in self._parse_diagnoses(value)
        ]
        return (
            diagnoses if any(code.is_releasable for code in diagnoses) else self._find_non_icd_code(value) + diagnoses
        )

    def _parse_value(self, value: str | None) -> list[dict[int, str]]:
        if not (value and self._is_diagnosis_domain):
            return []
        # A source value may hold several codes, as in "401.9, I10". The comma of 401,9 is a decimal mark.
        parts = re.split("[,;|]", re.sub(r"(?<=\d\d),(?=\d{1,2}\s*$)", ".", value))
        return [candidates for part in parts if (candidates := self._parse_without_filler(part))]

    def _parse_without_filler(self, text: str) -> dict[int, str]:
        """Return the candidates of `text`, without its filler X unless a code list has it with the X."""
        padded = parse_icd_candidates(text)
        if any(self._is_known_code(*candidate) for candidate in padded.items()):
            return padded
        category = re.fullmatch(r"(\w{3})\.X\w?", padded.get(10, ""))
        # The fifth character of M45X9 is a national extension of M45.
        if category and (category[0].endswith("X") or self._is_known_code(10, category[1])):
            return {10: category[1]}
        return parse_icd_candidates(strip_icd_filler(text.rstrip(" -")))

    def _find_non_icd_code(self, value: str) -> list[Code]:
        """Return the unique match of `value` in the shared vocabularies other than ICD diagnoses, or an empty list."""
        matches = self._known_codes.get((None, _normalize_code(value)), [])
        exact_matches = [code for code in matches if code.code == value.strip()] or matches
        return exact_matches[:1] if len({(code.vocabulary, code.code) for code in exact_matches}) == 1 else []

    def _select_candidate(self, candidates: dict[int, str], inferred_revision: int) -> tuple[int, str]:
        if len(candidates) == 1:
            return next(iter(candidates.items()))
        if inferred_revision:
            return inferred_revision, candidates[inferred_revision]
        # Maps omit most external causes, so an E code's absence from ICD-9 there proves nothing.
        if (
            candidates[9].startswith("V")
            and self._is_known_code(9, candidates[9])
            and not self._is_known_code(10, candidates[10])
        ):
            return 9, candidates[9]
        raise AmbiguousCodeError

    def _is_known_code(self, revision: int, code: str) -> bool:
        return (revision, code) in self._known_codes or bool(
            self._phecodes and self._phecodes.get_phecodes(revision, code)
        )

    def _get_edition_priority(self, vocabulary: str) -> tuple[bool, int, bool, str]:
        return (
            is_one_of(vocabulary, self.conventions.editions),
            self.conventions.vocabulary_counts.get(vocabulary, 0),
            vocabulary in _DEFAULT_VOCABULARIES.values(),
            vocabulary,
        )

    def _get_shared_editions(self, revision: int) -> list[str]:
        return [name for name in self._shared_names.values() if get_icd_revision(name) == revision]

    def select_edition(self, revision: int) -> str:
        """Return the vocabulary of a code of `revision` that CONCEPT does not list."""
        editions = self._get_shared_editions(revision)
        return max(editions, key=self._get_edition_priority, default=_DEFAULT_VOCABULARIES[revision])

    def _build_diagnosis_code(self, revision: int, code: str, has_public_concept: bool) -> Code:
        if matches := self._known_codes.get((revision, code)):
            return max(matches, key=lambda match: self._get_edition_priority(match.vocabulary))
        is_shared = bool(self._get_shared_editions(revision))
        is_releasable = is_shared and (has_public_concept or self._is_known_code(revision, code))
        return Code(self.select_edition(revision), code, None, is_releasable)


def _normalize_code(code: str) -> str:
    return code.strip().replace(".", "").upper()
