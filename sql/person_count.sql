-- The number of people in the CDM, for the attrition table and to size the partitions.
SELECT
    COUNT(DISTINCT person_id) AS people
FROM cdm.person
