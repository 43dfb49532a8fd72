"""Affirmed mentions of the variables' stems and words, found by the built-in annotator."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import batched
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from omop_topics.analyses.process.shared.variables import Variable
from omop_topics.site.cdm.database import Database
from omop_topics.site.cdm.temporary_tables import store_columns
from omop_topics.site.execution.inferences import infer_once, is_reference_partition
from omop_topics.site.nlp.skipped_notes import report_skipped_notes
from omop_topics.study.settings import AnnotatorSettings
lazy from omop_topics.site.nlp.annotator import Annotator
lazy from omop_topics.site.nlp.dictionary import build_dictionary
lazy from omop_topics.site.nlp.rule_files import LanguageRules, load_rules
lazy from omop_topics.site.nlp.streaming import annotate_stream

_WORD = re.compile(r"\w+")
_NOTES_PER_BATCH = 2048
_MAX_STEMS_PER_PATTERN = 100
"""RE2 limits the size of a compiled pattern."""


def _group_variables(variables: Mapping[str, Variable]) -> list[list[str]]:
    """Return groups of names in which no two variables can match the same word. Each group is one pass over the text.

    The annotator takes only the longest phrase, so "heart failure" would hide another variable's "failure".
    """
    words = {name: set(_WORD.findall(" ".join(value.stems + value.words))) for name, value in variables.items()}
    prefixes = {name: tuple(_WORD.findall(stem)[-1] for stem in value.stems) for name, value in variables.items()}

    def matches_word(name: str, other_name: str) -> bool:
        return any(word in words[name] or word.startswith(prefixes[name]) for word in words[other_name])

    groups: list[list[str]] = []
    for name in variables:
        for group in groups:
            if not any(matches_word(name, other) or matches_word(other, name) for other in group):
                group.append(name)
                break
        else:
            groups.append([name])
    return groups


def _truncate_words(texts: pa.ChunkedArray, stems: Sequence[str]) -> pa.ChunkedArray:
    """Return `texts` with each word that starts with a stem cut to that stem: the annotator matches whole words."""
    patterns = [
        re.sub("['\u2019]", "['\u2019]", r"[\s\pZ\p{Pd}]+".join(map(re.escape, stem.split())))
        for stem in sorted(stems, key=len)
    ]
    for alternatives in batched(patterns, _MAX_STEMS_PER_PATTERN, strict=False):
        # RE2's \b recognizes only ASCII letters.
        pattern = rf"(?i)(^|[^\pL\pN])({'|'.join(alternatives)})[\pL\pN]+"
        texts = pc.replace_substring_regex(texts, pattern, r"\1\2")
    return texts


def _read_notes(db: Database, notes_sql: str, stems: Sequence[str]) -> Iterator[pa.Table]:
    for batch in db.sql(f"SELECT note_id, person_index, day, text FROM ({notes_sql})").to_arrow_reader(
        _NOTES_PER_BATCH
    ):
        notes = pa.table(batch)
        yield notes.set_column(3, "text", _truncate_words(notes["text"], stems))


def _report_skipped_notes(status_counts: Counter[str]) -> None:
    """Warn with the first partition's fractions, and of any reason that only this partition has."""
    reference_counts = infer_once("phrase search statuses", lambda: status_counts)
    if status_counts and (is_reference_partition() or status_counts.keys() - reference_counts.keys()):
        report_skipped_notes(Counter(dict(status_counts) | dict(reference_counts)))


@dataclass(frozen=True)
class PhraseSearch:
    """The annotator's settings, with the contents of its rule files."""

    rules: dict[str, list[LanguageRules]]
    default_language: str
    n_jobs: int

    @classmethod
    def from_settings(cls, settings: AnnotatorSettings, n_jobs: int = -1) -> Self:
        return cls(load_rules(settings.rules), settings.language, n_jobs)

    def store_matches(self, db: Database, notes_sql: str, variables: Mapping[str, Variable]) -> None:
        """Create the temporary tables phrase_match (person_index, day, set_index) and phrase_note (person_index, day).

        set_index is an index of `variables`. phrase_note has the rows of `notes_sql` that the annotator did not skip.
        """
        dictionary, indices = build_dictionary([]), {name: index for index, name in enumerate(variables)}
        schema = pa.schema({"person_index": pa.int32(), "day": pa.date32()})
        annotated_notes, status_counts = [schema.empty_table()], Counter[str]()
        matches = [schema.append(pa.field("set_index", pa.int64())).empty_table()]
        for group_index, names in enumerate(_group_variables(variables)):
            # Negative ids cannot collide with the concepts of a site's rule files.
            entries = [
                (-1 - indices[name], phrase)
                for name in names
                for phrase in variables[name].stems + variables[name].words
            ]
            annotator = Annotator(dictionary, self.rules, extra_entries=entries, default_language=self.default_language)
            note_batches = _read_notes(db, notes_sql, [stem for name in names for stem in variables[name].stems])
            with closing(annotate_stream(annotator, note_batches, n_jobs=self.n_jobs)) as batches:
                for notes, (mentions, statuses) in batches:
                    days = notes.select(schema.names).cast(schema)
                    mentions = mentions.filter((pc.field("term_exists") == "Y") & (pc.field("note_nlp_concept_id") < 0))
                    set_indices = pa.array(-1 - np.asarray(mentions["note_nlp_concept_id"], np.int64))
                    matches.append(days.take(mentions["note_index"]).append_column("set_index", set_indices))
                    if group_index == 0:
                        annotated_notes.append(days.filter(pc.equal(statuses, "annotated")))
                        status_counts.update(statuses.to_pylist())
        _report_skipped_notes(status_counts)
        for table_name, tables in (("phrase_note", annotated_notes), ("phrase_match", matches)):
            table = pa.concat_tables(tables)
            store_columns(db, table_name, **{name: table[name].combine_chunks() for name in table.column_names})
