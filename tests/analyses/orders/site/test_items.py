"""When each kind of row becomes available. Person 1 is admitted from 1 March at 08:00 to 5 March at 12:00."""

import numpy as np
import pytest
from support.order_sites import open_tiny_context
from support.tiny_cdm import parse_rows

from omop_topics.analyses.orders.site.admissions import create_reader
from omop_topics.analyses.orders.site.items import TimelineReader
from omop_topics.analyses.orders.site.timelines import DAY, HOUR

VISIT = """
    visit_id | person_id | concept_id | start_day  | start_time          | end_day    | end_time
    10       | 1         | 9201       | 2020-03-01 | 2020-03-01 08:00:00 | 2020-03-05 | 2020-03-05 12:00:00
"""
DEMOGRAPHIC_TERMS = {"age:50-59", "sex:female"}


def build_row(concept_id, time, **columns):
    timestamp_columns = {"day": f"2020-03-{time[:2]}", "time": f"2020-03-{time}" if len(time) > 2 else ""}
    return {
        "person_id": 1,
        "visit_id": 10,
        "concept_id": concept_id,
        "type_concept_id": 32817,
        **timestamp_columns,
        **columns,
    }


def read_timelines(directory, visit_occurrence=VISIT, include_team=False, **tables):
    with open_tiny_context(directory, visit_occurrence=visit_occurrence, **tables) as context:
        reader = TimelineReader(context.snapshot, context.settings, include_team=include_team)
        return reader.read_timelines(np.arange(len(reader.person)))


def get_query_counts(timelines, hours):
    counts = timelines.count_items_before(np.array([0]), np.array([round(hours * HOUR)]))
    return dict(zip(timelines.terms[counts.indices].tolist(), counts.data.tolist(), strict=True))


def get_next_order_terms(timelines, hours, horizon=DAY):
    prediction_times = timelines.build_prediction_times(np.array([0]), np.array([hours * HOUR]))
    return set(timelines.terms[timelines.find_next_orders(prediction_times, horizon).indices])


def test_count_items_before_rows_at_or_after_index_time_are_excluded(tmp_path):
    high_result = {"value": 9, "range_low": 1, "range_high": 2}
    timelines = read_timelines(
        tmp_path,
        drug_exposure=[
            build_row(101, "01 07:30:00"),
            build_row(102, "01 11:59:59"),
            build_row(103, "01 12:00:00"),
            build_row(102, "01 13:00:00"),  # A repeat of a prior order, so not in the ground truth.
            build_row(104, "02 11:59:59"),
            build_row(105, "02 12:00:00"),
        ],
        measurement=[build_row(201, "01 09:15:00", **high_result), build_row(202, "01 11:15:00", **high_result)],
        procedure_occurrence=[build_row(301, "01"), build_row(302, "01 00:00:00"), build_row(303, "01 09:10:00")],
        condition_occurrence=[
            build_row(401, "01 09:05:00"),
            build_row(402, "01 09:10:00", type_concept_id=32821),
            build_row(403, "01 09:20:00", condition_status_concept_id=32896),
            build_row(404, "01 08:00:00"),  # The admission's timestamp.
            build_row(405, "01"),
            build_row(406, "01 12:00:00"),
        ],
    )
    early_terms = {"drug:101", "drug:102", "test:201", "test:202", "result:201|high", "procedure:303", "diagnosis:401"}
    assert set(get_query_counts(timelines, 4)) == DEMOGRAPHIC_TERMS | early_terms
    assert get_next_order_terms(timelines, 4) == {"drug:103", "drug:104", "procedure:301", "procedure:302"}
    assert get_next_order_terms(timelines, 4, horizon=60) == {"drug:103"}
    later_terms = set(get_query_counts(timelines, 24))
    assert {"result:202|high", "diagnosis:405", "diagnosis:406"} <= later_terms
    assert not {"diagnosis:402", "diagnosis:403", "diagnosis:404"} & later_terms


def test_read_timelines_mixed_rows_match_paper_preprocessing(tmp_path):
    timelines = read_timelines(
        tmp_path,
        [{**parse_rows(VISIT)[0], "provider_id": 7}],
        include_team=True,
        drug_exposure=[
            build_row(11, "01 09:10:00", route_concept_id=4132161),
            build_row(11, "01 09:10:00", route_concept_id=4132161),
            build_row(12, "01 10:10:00", route_concept_id=4132161),
            build_row(12, "01 11:10:00", route_concept_id=4171047),
        ],
        measurement=[build_row(3027018, "01 09:10:00", value=80)],  # Heart rate is routine.
        condition_occurrence=[build_row(312437, "01 09:10:00", source_concept_id=44)],
        provider=[{"provider_id": 7, "specialty_concept_id": 38004451}],
        concept="""
            concept_id | name        | vocabulary_id | concept_class_id | code
            1          | furosemide  | RxNorm        | Ingredient       | 4603
            44         | Short of breath | ICD9CM    | 5-dig billing    | 786.05
        """,
        concept_ancestor="""
            ancestor_id | descendant_id | levels
            1           | 11            | 2
            1           | 12            | 2
        """,
    )
    assert get_query_counts(timelines, 24) == {
        "drug:1|route:4132161": 2,
        "drug:1|route:4171047": 1,
        **dict.fromkeys(
            [*DEMOGRAPHIC_TERMS, "team:38004451", *(f"diagnosis:ICD9CM:{code}" for code in ("786", "786.0", "786.05"))],
            1,
        ),
    }
    assert timelines.names[: timelines.n_orders].tolist() == ["furosemide (oral)", "furosemide (intravenous)"]


@pytest.mark.parametrize("time_suffix", ["", " 00:00:00", " 12:00:00"], ids=["none", "midnight", "noon"])
def test_read_timelines_placeholder_times_use_whole_days(tmp_path, time_suffix):
    orders = [build_row(100 + index, f"0{1 + index // 10}{time_suffix}") for index in range(30)]
    timelines = read_timelines(tmp_path, drug_exposure=orders)
    assert timelines.whole_days
    assert set(get_query_counts(timelines, 23.99)) == DEMOGRAPHIC_TERMS
    assert set(get_query_counts(timelines, 24)) == DEMOGRAPHIC_TERMS | {f"drug:{index}" for index in range(100, 110)}
    assert get_next_order_terms(timelines, 24) == {f"drug:{index}" for index in range(110, 120)}


def test_read_timelines_hourly_rounding_accepts_midnight(tmp_path):
    timelines = read_timelines(
        tmp_path, drug_exposure=[build_row(100 + hour, f"02 {hour:02}:00:00") for hour in range(24)]
    )
    assert set(get_query_counts(timelines, 16.5)) == DEMOGRAPHIC_TERMS | {"drug:100"}


def test_read_timelines_copied_admission_timestamp_is_deferred_to_discharge(tmp_path):
    copied_rows = [build_row(300 + index, "01 08:00:00", type_concept_id=32821) for index in range(5)]
    timelines = read_timelines(tmp_path, procedure_occurrence=[*copied_rows, build_row(399, "01 09:30:00")])
    assert set(get_query_counts(timelines, 24)) == DEMOGRAPHIC_TERMS | {"procedure:399"}


def test_build_prediction_times_after_discharge_are_excluded(tmp_path):
    short_visit = VISIT.replace("2020-03-05", "2020-03-01")
    timelines = read_timelines(tmp_path, short_visit, drug_exposure=[build_row(101, "01 09:30:00")])
    assert timelines.build_prediction_times(np.array([0]), np.array([1, 4, 8]) * HOUR).time.tolist() == [HOUR]


@pytest.mark.parametrize(
    ("local_settings", "expected"), [({}, set()), ({"visit_provider_is_admitting": True}, {"team:38004451"})]
)
def test_create_reader_team_is_known_only_if_provider_is_admitting(tmp_path, local_settings, expected):
    tables = {
        "visit_occurrence": [{**parse_rows(VISIT)[0], "provider_id": 7}],
        "provider": [{"provider_id": 7, "specialty_concept_id": 38004451}],
        "drug_exposure": [build_row(101, "02 09:30:00")],
    }
    with open_tiny_context(tmp_path, local_settings=local_settings, **tables) as context:
        assert (
            set(get_query_counts(create_reader(context, None).read_timelines(np.array([0])), 24))
            == DEMOGRAPHIC_TERMS | expected
        )


def test_read_timelines_diagnoses_coded_after_the_stay_are_not_in_a_query(tmp_path):
    record_types = [*range(44818709, 44818714), 32859, 32860, 32861, 38000215, 38000230, 32879]
    conditions = [build_row(400 + index, "01 09:10:00", type_concept_id=id_) for index, id_ in enumerate(record_types)]
    conditions += [build_row(id_, f"01 10:{id_ % 60:02}:00", condition_status_concept_id=id_) for id_ in (32891, 32902)]
    conditions.append(build_row(499, "01 09:20:00", type_concept_id=38000245))  # A problem list entry
    assert set(get_query_counts(read_timelines(tmp_path, condition_occurrence=conditions), 24)) == DEMOGRAPHIC_TERMS | {
        "diagnosis:499"
    }


def test_read_timelines_diagnosis_dated_by_onset_is_not_in_a_query(tmp_path):
    conditions = [
        build_row(401, "01", day="2020-02-29"),
        build_row(402, "01", day="2020-02-10") | {"time": "2020-02-10 10:15:00"},
        build_row(403, "01", day="2020-02-29") | {"time": "2020-02-29 23:15:00"},  # In the emergency room
    ]
    timelines = read_timelines(tmp_path, condition_occurrence=conditions, drug_exposure=[build_row(101, "02 09:30:00")])
    assert set(get_query_counts(timelines, 24)) == DEMOGRAPHIC_TERMS | {"diagnosis:403"}


def test_read_timelines_diagnosis_with_transfer_timestamp_is_not_in_a_query(tmp_path):
    (visit,) = parse_rows(VISIT)
    visits = [visit, {**visit, "visit_id": 11, "start_time": "2020-03-01 10:30:00"}]
    conditions = [build_row(401, "01 10:30:00", visit_id=11), build_row(402, "01 10:45:00", visit_id=11)]
    assert set(
        get_query_counts(read_timelines(tmp_path, visits, condition_occurrence=conditions), 4)
    ) == DEMOGRAPHIC_TERMS | {"diagnosis:402"}


@pytest.mark.parametrize(("delay_hours", "expected"), [(2, True), (24, False)])
def test_read_timelines_whole_days_applies_result_delay(tmp_path, delay_hours, expected):
    measurements = [build_row(201, "01", value=9, range_low=1, range_high=2)]
    orders = {"result_delay_hours": delay_hours}
    with open_tiny_context(tmp_path, orders=orders, visit_occurrence=VISIT, measurement=measurements) as context:
        timelines = create_reader(context, None).read_timelines(np.array([0]))
    assert timelines.whole_days
    assert ("result:201|high" in get_query_counts(timelines, 24)) == expected
