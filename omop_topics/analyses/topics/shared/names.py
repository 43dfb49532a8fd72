"""Topic names: derived from the top terms, unless the study lead overrides them in topic_names.csv."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from textwrap import shorten

import numpy as np
import pyarrow as pa

from omop_topics.analyses.topics.shared.models import AlignedModel, AlignedModels
from omop_topics.analyses.topics.shared.settings import DEFAULT_GROUP
from omop_topics.common.settings_types import NETWORK
from omop_topics.lda.counts import Float64Array, IndexArray
from omop_topics.tabular.header import Column
from omop_topics.tabular.user_tables import read_user_table

NAMES_FILE = "topic_names.csv"
MAX_NAME_LENGTH = 1000
"""It admits any default name, which has up to three concept names of 255 characters."""
TOP_TERM_COUNT = 10
type TopicKey = tuple[str, str, int]
"""The group, the model, and the 0-based topic number."""


def get_top_indices(weights: Float64Array, max_count: int) -> IndexArray:
    """Return the indices of up to `max_count` largest positive `weights`, in descending order of weight."""
    positive_indices = np.flatnonzero(weights > 0)
    return positive_indices[np.argsort(-weights[positive_indices], kind="stable")[:max_count]]


def read_request_names(topic_list: pa.Table) -> dict[TopicKey, str]:
    return {(row["group"], row["model"], row["topic"]): row["name"] for row in topic_list.to_pylist()}


def compute_relevance(counts: Float64Array, term_fractions: Float64Array) -> Float64Array:
    """Return count * log(1 + lift) for one topic's `counts`. `term_fractions` are those of the whole model."""
    return np.asarray(counts * np.log1p(counts / counts.sum() / term_fractions))


def find_top_term_indices(model: AlignedModel) -> Iterator[IndexArray]:
    """Yield the columns of each topic's most distinctive terms, ranked by `compute_relevance`.

    By count alone, a frequent term such as hypertension would rank first in half of the topics.
    """
    term_fractions = model.totals / model.totals.sum()
    for start, stop in pairwise(model.counts.indptr):
        terms, counts = model.counts.indices[start:stop], model.counts.data[start:stop]
        yield terms[get_top_indices(compute_relevance(counts, term_fractions[terms]), TOP_TERM_COUNT)]


def find_top_terms(groups: Mapping[str, AlignedModels]) -> dict[TopicKey, list[str]]:
    return {
        (group, name, topic): [models.terms[index] for index in indices]
        for group, models in groups.items()
        for name, model in models.items()
        for topic, indices in zip(model.topics.tolist(), find_top_term_indices(model), strict=True)
    }


def build_default_names(top_terms: Mapping[TopicKey, list[str]], term_names: Mapping[str, str]) -> dict[TopicKey, str]:
    """Return names that are unique within each model: two terms, or else three, or else with the topic number."""

    def join_terms(key: TopicKey, term_count: int) -> str:
        return "; ".join(list(dict.fromkeys(term_names.get(term, term) for term in top_terms[key]))[:term_count])

    def find_duplicates(names: Mapping[TopicKey, str]) -> list[TopicKey]:
        # "A; B" and "B; A" are duplicates to a reader.
        identities = {key: (key[:2], frozenset(name.split("; "))) for key, name in names.items()}
        occurrences = Counter(identities.values())
        return [key for key, identity in identities.items() if occurrences[identity] > 1]

    names = {key: join_terms(key, 2) for key in top_terms}
    names |= {key: join_terms(key, 3) for key in find_duplicates(names)}
    return names | {key: f"{names[key]} (topic {key[2] + 1})" for key in find_duplicates(names)}


def build_format_1_names(top_terms: Mapping[TopicKey, list[str]], term_names: Mapping[str, str]) -> dict[TopicKey, str]:
    """Return the abbreviated names of a format 1 request, which must be rebuilt with the same content."""

    def shorten_name(name: str) -> str:
        shortened = shorten(name, 36, placeholder="\N{HORIZONTAL ELLIPSIS}")
        return shortened if len(shortened) > 1 else name[:36]

    return {
        key: "; ".join(shorten_name(term_names.get(term, term)) for term in terms[:2])
        for key, terms in top_terms.items()
    }


def read_custom_names(path: Path, top_terms: Mapping[TopicKey, list[str]]) -> tuple[dict[TopicKey, str], list[int]]:
    """Return the names in `path`, if it exists, and the line numbers that match no topic.

    Unmatched lines are typically names written for a rehearsal on other data.
    """
    if not path.exists():
        return {}, []
    optional_columns = [
        Column("site", ("model",), False),
        Column("group", (), False),
        Column("leading_term", (), False),
    ]
    table = read_user_table(path, [Column("topic", ("topic number",)), Column("name", ("label",)), *optional_columns])
    keys = {(group.casefold(), model.casefold(), topic + 1): (group, model, topic) for group, model, topic in top_terms}
    names: dict[TopicKey, str] = {}
    unused_lines = []
    columns = (table.get_text(column) for column in ("group", "site", "name", "leading_term"))
    for row, (topic, group, site, name, term) in enumerate(zip(table.parse_ids("topic"), *columns, strict=True)):
        # A control character would make the charts' SVG invalid.
        name = " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", name).split())
        key = keys.get(((group or DEFAULT_GROUP).casefold(), (site or NETWORK).casefold(), topic))
        if len(name) > MAX_NAME_LENGTH:
            raise table.build_row_error(row, f"the name is longer than {MAX_NAME_LENGTH} characters. Shorten it.")
        if not name:
            continue
        if key is None or (term and term.casefold() not in map(str.casefold, top_terms[key])):
            unused_lines.append(table.line_numbers[row])
        elif names.setdefault(key, name) != name:
            raise table.build_row_error(row, f"topic {topic} already has another name. Delete one of the two rows.")
    return names, unused_lines
