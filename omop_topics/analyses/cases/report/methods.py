"""The cases section's definitions of terms, and its paragraphs for the report's methods."""

from omop_topics.analyses.cases.shared.private_classifier import MAX_TERM_COUNT
from omop_topics.analyses.cases.shared.settings import Settings
from omop_topics.privacy.queries import TEST_FRACTION

TERM_DEFINITIONS = {
    "Concept search": "Finds a case if the admission's notes affirm the condition.",
    "ICD rule": "Finds a case if the admission has one of the study's diagnosis codes.",
    "Logistic model": "Finds a case from a few concepts in the notes, with weights learned from chart review.",
    "Derived search": "Finds a case if the notes affirm any of the main concepts of a learned model.",
    "Sensitivity, specificity": "Of the cases by chart review, the fraction found; of the others, the fraction not.",
    "PPV, NPV": (
        "Positive and negative predictive value. Of the people found, the fraction who are cases; of the others, the "
        "fraction who are not."
    ),
    "Test split": "Labelled people who were not used to learn the model.",
    "Kappa": "Agreement beyond chance, from 0 (none) to 1 (complete).",
}
TREE_MODEL_DEFINITIONS = {
    "Concept model": "An XGBoost model of the concepts in the notes.",
    "Document-concept model": "The same, with a feature for each concept in each type of document.",
    "SHAP value": "How much a feature changes a model's prediction for a person.",
}


def describe_methods(settings: Settings, is_private: bool) -> list[str]:
    exclusion = " Obstetric admissions were excluded." if settings.exclude_obstetric else ""
    cohort = (
        f"One completed admission of each adult was classified for {settings.condition} by a search of affirmed "
        f"concepts in its notes and by its diagnosis codes.{exclusion} The two were compared with each other and, at "
        "sites with labels, with chart review."
    )
    if is_private:
        return [
            cohort,
            f"Each site with labels fitted a logistic regression on at most {MAX_TERM_COUNT} concepts to noisy sums "
            f"over {1 - TEST_FRACTION:.0%} of its people, and scored it on the rest. Models that were ready before the "
            "last round were validated at the other sites. Confusion matrices were released with Gaussian noise and "
            "summed over sites. The 95% intervals inverted a score test that included noise and sampling error.",
        ]
    return [
        cohort,
        "Each site with enough labels fitted XGBoost models to four fifths of them, on the features that ranked in the "
        f"top {settings.top_features} by gain in all five folds, and scored them on the rest. Searches and logistic "
        "models on those features that were ready before the last round were validated at the other sites. Confusion "
        "matrices were released in bins and summed over sites. The 95% intervals covered the Wilson intervals of all "
        "counts within the bins.",
    ]
