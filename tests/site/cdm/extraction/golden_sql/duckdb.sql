SELECT
  COUNT(DISTINCT person_id) AS people
FROM cdm.person;

SELECT
  cdm_version,
  vocabulary_version,
  cdm_release_date
FROM cdm.cdm_source;

SELECT
  ancestor_concept_id,
  descendant_concept_id,
  min_levels_of_separation
FROM cdm.concept_ancestor
WHERE
  ancestor_concept_id IN (
    262, 5083, 8756, 8870, 8883, 9201, 9202, 9203, 32036, 581458, 581476, 581477, 581478, 3016723, 38004193, 38004207, 42898160
  );

SELECT
  person_id,
  gender_concept_id,
  year_of_birth
FROM cdm.person
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735;

SELECT
  person_id,
  observation_period_start_date,
  observation_period_end_date
FROM cdm.observation_period
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735;

SELECT
  person_id,
  death_date,
  CASE WHEN death_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30' THEN NULL ELSE death_datetime END
FROM cdm.death
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735;

SELECT
  visit_occurrence_id,
  person_id,
  visit_concept_id,
  visit_start_date,
  visit_end_date,
  visit_type_concept_id,
  visit_start_datetime,
  visit_end_datetime,
  provider_id,
  care_site_id,
  CASE
    WHEN visit_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
    THEN NULL
    ELSE visit_start_datetime
  END,
  CASE
    WHEN visit_end_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
    THEN NULL
    ELSE visit_end_datetime
  END
FROM cdm.visit_occurrence
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735;

SELECT
  subject_id,
  cohort_start_date,
  cohort_end_date
FROM results.cohort
WHERE
  cohort_definition_id IN (7)
  AND (((CAST(subject_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735;

SELECT
  person_id,
  condition_concept_id,
  condition_start_date,
  condition_source_value,
  CASE
    WHEN condition_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
    THEN NULL
    ELSE condition_start_datetime
  END
FROM cdm.condition_occurrence
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735
  AND person_id IN (
    SELECT
      subject_id
    FROM results.cohort
    WHERE
      cohort_definition_id = 7
  )
  AND person_id IN (
    SELECT
      person_id
    FROM cdm.visit_occurrence
    WHERE
      visit_concept_id IN (262, 9201)
      AND (
        (
          visit_start_date >= DATE '2019-12-31' AND visit_start_date < DATE '2022-01-02'
        )
        OR visit_start_date IS NULL
        OR NOT visit_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
      )
  );

SELECT
  person_id,
  measurement_concept_id,
  measurement_date,
  measurement_datetime,
  value_as_number,
  CASE
    WHEN measurement_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
    THEN NULL
    ELSE measurement_datetime
  END
FROM cdm.measurement
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735
  AND person_id IN (
    SELECT
      subject_id
    FROM results.cohort
    WHERE
      cohort_definition_id = 7
  )
  AND person_id IN (
    SELECT
      person_id
    FROM cdm.visit_occurrence
    WHERE
      visit_concept_id IN (262, 9201)
      AND (
        (
          visit_start_date >= DATE '2019-12-31' AND visit_start_date < DATE '2022-01-02'
        )
        OR visit_start_date IS NULL
        OR NOT visit_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
      )
  )
  AND (
    measurement_concept_id IN (3016723) OR measurement_source_concept_id IN (3016723)
  );

SELECT
  note_id,
  person_id,
  note_date,
  visit_occurrence_id,
  note_class_concept_id,
  CASE WHEN note_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30' THEN NULL ELSE note_datetime END
FROM cdm.note
WHERE
  (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735
  AND person_id IN (
    SELECT
      subject_id
    FROM results.cohort
    WHERE
      cohort_definition_id = 7
  )
  AND person_id IN (
    SELECT
      person_id
    FROM cdm.visit_occurrence
    WHERE
      visit_concept_id IN (262, 9201)
      AND (
        (
          visit_start_date >= DATE '2019-12-31' AND visit_start_date < DATE '2022-01-02'
        )
        OR visit_start_date IS NULL
        OR NOT visit_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
      )
  );

SELECT
  note_id,
  note_nlp_concept_id,
  note_nlp_source_concept_id,
  term_exists,
  term_modifiers,
  term_temporal,
  section_concept_id
FROM cdm.note_nlp
WHERE
  note_id IN (
    SELECT
      note_id
    FROM cdm.note
    WHERE
      (((CAST(person_id AS BIGINT) % CAST(2147483647 AS BIGINT) + 2147483647) % CAST(2147483647 AS BIGINT)) * 890010419 + 1238865182) % CAST(2147483647 AS BIGINT) < 1610612735
      AND person_id IN (
        SELECT
          subject_id
        FROM results.cohort
        WHERE
          cohort_definition_id = 7
      )
      AND person_id IN (
        SELECT
          person_id
        FROM cdm.visit_occurrence
        WHERE
          visit_concept_id IN (262, 9201)
          AND (
            (
              visit_start_date >= DATE '2019-12-31' AND visit_start_date < DATE '2022-01-02'
            )
            OR visit_start_date IS NULL
            OR NOT visit_start_date BETWEEN DATE '1900-01-03' AND DATE '2998-12-30'
          )
      )
  );

SELECT
  ancestor_concept_id,
  descendant_concept_id,
  min_levels_of_separation
FROM cdm.concept_ancestor
WHERE
  descendant_concept_id IN (0);

SELECT
  concept_id,
  concept_name,
  domain_id,
  vocabulary_id,
  concept_class_id,
  standard_concept,
  concept_code
FROM cdm.concept
WHERE
  concept_id IN (0);

SELECT
  concept_id,
  concept_name,
  domain_id,
  vocabulary_id,
  concept_class_id,
  standard_concept,
  concept_code
FROM cdm.concept
WHERE
  UPPER(REPLACE(REPLACE(REPLACE(vocabulary_id, '-', ''), '_', ''), ' ', '')) IN ('ICD10CM');
