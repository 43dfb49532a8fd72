-- The text of notes, for the built-in annotator. It never leaves the site.
SELECT
    note_id,
    person_id,
    language_concept_id,
    note_text AS text
FROM cdm.note
WHERE in_study(person_id)
