"""The label sets of earlier runs and their test splits, persisted between runs."""

from pathlib import Path

import numpy as np

from omop_topics.analyses.cases.site.labels import MatchedLabels
from omop_topics.analyses.cases.site.splitting import draw_test_mask
from omop_topics.common.versioned_record import VersionedRecord

HISTORY_FILE = "labels.json"


class Review(VersionedRecord):
    """One set of labels, sorted by person_id."""

    person_ids: list[int]
    visit_ids: list[int]
    is_case: list[bool]
    in_test: list[bool]

    def get_labels(self) -> MatchedLabels:
        return MatchedLabels(np.array(self.person_ids), np.array(self.visit_ids), np.array(self.is_case))

    def count_changes(self, matched: MatchedLabels) -> list[int]:
        """Return how many people joined, left or changed admission among the cases, and among the non-cases."""
        previous = set(zip(self.person_ids, self.visit_ids, self.is_case, strict=True))
        current = zip(matched.person_ids.tolist(), matched.visit_ids.tolist(), matched.is_case.tolist(), strict=True)
        changed = {(person_id, is_case) for person_id, _, is_case in previous.symmetric_difference(current)}
        return [sum(is_case == label for _, is_case in changed) for label in (True, False)]


class History(VersionedRecord):
    reviews: tuple[Review, ...] = ()

    @classmethod
    def from_directory(cls, directory: Path) -> History:
        return cls.read_json(directory / HISTORY_FILE) if (directory / HISTORY_FILE).exists() else cls()

    def select_review(self, matched: MatchedLabels, seed: int, min_cell_count: int) -> Review:
        """Return an earlier label set if it equals `matched` or differs by too few people, and otherwise a new one.

        Two releases on nearly identical labels would disclose the people in their difference.
        """
        for review in reversed(self.reviews):
            changes = review.count_changes(matched)
            if not any(changes) or any(0 < change_count < min_cell_count for change_count in changes):
                return review
        # Split assignments are permanent, so that a released model is never tested on its own training data.
        previous_in_test = {
            person_id: in_test
            for review in self.reviews
            for person_id, in_test in zip(review.person_ids, review.in_test, strict=True)
        }
        in_test = np.array([previous_in_test.get(person_id, False) for person_id in matched.person_ids.tolist()])
        is_new = ~np.isin(matched.person_ids, list(previous_in_test))
        in_test[is_new] = draw_test_mask(matched.person_ids[is_new], matched.is_case[is_new], seed)
        return Review(
            person_ids=matched.person_ids.tolist(),
            visit_ids=matched.visit_ids.tolist(),
            is_case=matched.is_case.tolist(),
            in_test=in_test.tolist(),
        )

    def append_review(self, directory: Path, review: Review) -> None:
        if review not in self.reviews:
            History(reviews=(*self.reviews, review)).write_json(directory / HISTORY_FILE)
