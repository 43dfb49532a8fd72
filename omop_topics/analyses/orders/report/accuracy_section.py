"""Report blocks for round 1: each method's accuracy, and order set usage."""

from collections import defaultdict
from collections.abc import Iterator

from omop_topics.analyses.orders.coordinator.results import OrdersResults
from omop_topics.analyses.orders.coordinator.statistics import (
    HOURS,
    ORDER_SET_USES,
    WHOLE_DAYS,
    Row,
    filter_longest_horizon,
)
from omop_topics.analyses.orders.report import charts
from omop_topics.analyses.orders.report.charts import MEASURE_LABELS, METHOD_LABELS, format_horizon
from omop_topics.analyses.orders.shared import tables
from omop_topics.analyses.orders.shared.queries import USAGE_LIMITS
from omop_topics.common.settings_types import NETWORK
from omop_topics.common.text_formatting import format_list, format_truncated_list
from omop_topics.privacy.intervals import Z_95
from omop_topics.reporting.blocks import (
    Block,
    Caveat,
    CollapsibleBlock,
    Figure,
    FormattedNumber,
    Heading,
    PanelSelector,
    TableBlock,
    Text,
)

MAX_SITE_PANELS = 4
_METHOD_PHRASES = frozendict(
    blend="a blend of methods",
    topics="a topic model",
    association="co-occurrence",
    popularity="the most common orders",
    order_sets="the order sets",
)


def _format_protocol(row: Row) -> str:
    index_times = "when an order set was used" if row["index_times"] == ORDER_SET_USES else "at fixed times"
    return index_times + (", by whole days" if row["clock"] == WHOLE_DAYS else "")


def _group_network_rows(rows: list[Row]) -> dict[str, list[Row]]:
    """Return the network's rows by evaluation protocol, in descending order of person count."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: list(METHOD_LABELS).index(row["method"])):
        if row["site"] == NETWORK:
            groups[_format_protocol(row)].append(row)
    return dict(sorted(groups.items(), key=lambda group: -max(row["people"] for row in group[1])))


def summarize_accuracy(results: OrdersResults) -> Iterator[str]:
    groups = _group_network_rows(filter_longest_horizon(results.metrics))
    if not groups:
        outcome = "exceed the noise" if results.is_private else "be released"
        yield f"Too few people were scored for any accuracy of order predictions to {outcome}."
        return
    protocol, rows = next(iter(groups.items()))
    first_row, *other_rows = rows
    comparisons = [f"{row['precision']:.0%} for {_METHOD_PHRASES[row['method']]}" for row in other_rows]
    yield (
        f"Of the orders that {_METHOD_PHRASES[first_row['method']]} suggested {protocol}, {first_row['precision']:.0%} "
        f"were placed within {format_horizon(first_row)}{f', against {format_list(comparisons)}' * bool(comparisons)}."
    )
    if results.is_private:
        margin = Z_95 * max(row["precision_se"] for row in rows)
        yield f"With privacy noise and sampling error, each is uncertain by {100 * margin:.1f} points (95%)."
    if sites := results.notices["whole_days"]:
        yield f"Orders are evaluated by whole days at {format_truncated_list(sorted(sites))}, for lack of times of day."


def build_summary_figure(results: OrdersResults) -> Figure | None:
    for rows in _group_network_rows(filter_longest_horizon(results.metrics)).values():
        caption = f"The fraction of each method's suggestions that were placed within {format_horizon(rows[0])}."
        return Figure("orders_summary", charts.plot_precision_bars(rows), caption)
    return None


def build_accuracy_blocks(results: OrdersResults) -> Iterator[Block]:
    exact_methods = "Association ranks by co-occurrence with the patient's items, and the blend combines these with "
    exact_methods += "the time since admission. "
    yield Text(
        "Each site trains on the first 24 hours of its admissions, and ranks the orders that a held-out patient has "
        "not had yet. Topics rank by P(order | patient). Popularity ranks by an order's frequency. "
        f"{'' if results.is_private else exact_methods}"
        f"Precision and recall are of the top {results.settings.top_n} or, at an order set's use, of as many as "
        "it offers. Only index times followed by a new order are scored. The results describe past practice and "
        "are not clinical advice."
    )
    if results.is_private:
        yield Text(
            "Models and metrics are estimated from noisy sums, on the orders that are frequent enough to exceed the "
            "noise. Intervals include the noise and the sampling error of the scored people. Association, the blend, "
            "the curve of AUC by topic count and quartiles of order set use need a site's exact data, so they are "
            "only in its local report (`omop-topics site report`)."
        )
    for code, message in tables.NOTICES.messages.items():
        if sites := results.notices[code]:
            yield (Caveat if code in ("whole_days", "unresolved_topics") else Text)(
                f"At {format_truncated_list(sorted(sites))}, {message}."
            )
    yield Heading("Accuracy")
    longest_horizon_rows = filter_longest_horizon(results.metrics)
    tests = _group_network_rows(filter_longest_horizon(results.differences))
    if len(groups := _group_network_rows(longest_horizon_rows)) > 1:
        yield Caveat(
            "Sites that predict at different index times solve different tasks, so they are pooled separately."
        )
    for protocol, rows in groups.items():
        yield TableBlock(
            ["Method", *MEASURE_LABELS.values()],
            [[METHOD_LABELS[row["method"]], *_format_measures(row)] for row in rows],
            f"Means over about {round(rows[0]['people'], -1):,.0f} people, {protocol}, "
            f"with a horizon of {format_horizon(rows[0])}{', and 95% intervals' * results.is_private}.",
        )
        yield _build_difference_table(tests.get(protocol, []), "z" if results.is_private else "t")
    if suppressed_sites := {row["site"] for row in longest_horizon_rows if row["auc"] is None}:
        cause = (
            "is mostly noise, so it is neither shown nor pooled: too few people were scored"
            if results.is_private
            else "is suppressed: too few people were scored, or too few differ from the most common score"
        )
        yield Caveat(f"At {format_truncated_list(sorted(suppressed_sites))}, accuracy {cause}.")
    yield CollapsibleBlock("Each site's accuracy", [_build_site_table(results, longest_horizon_rows)])
    yield from _build_horizon_blocks(results)
    yield from _build_k_curve_blocks(results)
    yield from _build_order_set_blocks(results)


def _format_estimate(row: Row, column: str, number_format: str = ".3f") -> FormattedNumber | float | None:
    """Return the value of `column`, as text with its interval if the row has one."""
    if (lower := row.get(f"{column}_lower")) is None:
        return row.get(column)
    value, upper = row[column], row[f"{column}_upper"]
    text = f"{value:{number_format}} ({lower:{number_format}} to {upper:{number_format}})"
    return FormattedNumber(text, value, (lower, upper))


def _format_measures(row: Row) -> list[FormattedNumber | float | None]:
    return [_format_estimate(row, measure) for measure in MEASURE_LABELS]


def format_difference(row: Row) -> str:
    """Format a paired test with enough digits that no limit rounds to 0 and the p value does not round to 0.05."""
    lower, upper, p_value = row["lower"], row["upper"], row["p_value"]
    decimals = next((count for count in range(3, 10) if round(lower, count) and round(upper, count)), 3)
    digits = next((count for count in range(2, 10) if f"{p_value:.{count}g}" != "0.05"), 2)
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.{digits}g}"
    return f"{row['difference']:+z.3f} ({lower:+z.{decimals}f} to {upper:+z.{decimals}f}), {p_text}"


def _build_difference_table(rows: list[Row], test_name: str) -> TableBlock:
    cells: dict[tuple[str, str], dict[str, FormattedNumber]] = defaultdict(dict)
    for row in rows:
        cells[row["method"], row["versus"]][row["measure"]] = FormattedNumber(
            format_difference(row), row["difference"], (row["lower"], row["upper"])
        )
    return TableBlock(
        ["Difference", *MEASURE_LABELS.values()],
        [
            [f"{METHOD_LABELS[method]} \u2212 {METHOD_LABELS[baseline].lower()}", *differences.values()]
            for (method, baseline), differences in cells.items()
        ],
        f"Paired {test_name} tests over the same people, with 95% intervals.",
    )


def _build_site_table(results: OrdersResults, longest_horizon_rows: list[Row]) -> TableBlock:
    rows = [row for row in longest_horizon_rows if row["site"] != NETWORK]
    return TableBlock(
        ["Site", "Topics", "Index times", "Method", "People", *MEASURE_LABELS.values()],
        [
            [
                row["site"],
                (k := results.chosen_k.get(row["site"])) and int(k),
                _format_protocol(row),
                METHOD_LABELS[row["method"]],
                row["people"] and round(row["people"]),
                *_format_measures(row),
            ]
            for row in rows
        ],
        f"At the longest horizon. Person counts are {'noisy' if results.is_private else 'midpoints of bins'}.",
    )


def _build_horizon_blocks(results: OrdersResults) -> Iterator[Block]:
    for clock, name in ((HOURS, "orders_horizons"), (WHOLE_DAYS, "orders_horizons_by_days")):
        rows = [row for row in results.metrics if row["clock"] == clock and row["auc"] is not None]
        if len({row["horizon_hours"] for row in rows}) < 2:
            continue
        sites = sorted({row["site"] for row in rows} - {NETWORK})
        if len(sites) <= MAX_SITE_PANELS:
            panels = {site: [row for row in rows if row["site"] == site] for site in sites}
        else:
            panels = {
                protocol.capitalize(): network_rows for protocol, network_rows in _group_network_rows(rows).items()
            }
        yield Figure(
            name,
            charts.plot_horizon_curves(panels),
            f"Accuracy by prediction horizon{', with 95% intervals' * results.is_private}.",
        )


def _build_k_curve_blocks(results: OrdersResults) -> Iterator[Block]:
    rows = [row for row in results.k_curve if row["auc"] is not None]
    if len({row["k"] for row in rows}) > 1:
        has_site_panels = len({row["site"] for row in rows}) <= MAX_SITE_PANELS
        yield Heading("Number of topics")
        yield Figure(
            "orders_k_curve",
            charts.plot_k_curve(rows if has_site_panels else filter_longest_horizon(rows), by_horizon=has_site_panels),
            "AUC of topics on the tuning split. A site selects the smallest count whose AUC is close to its best.",
        )


def _build_usage_table(usage: dict[str, Row], is_private: bool) -> TableBlock:
    rows = {label: usage[measure] for measure, label in tables.USAGE_LABELS.items() if measure in usage}
    caption = "In the first 24 hours of admissions with an order set, counting only the orders that are modelled."
    if is_private:
        return TableBlock(
            ["Measure", "Mean (95% interval)", "SD", "Clipped at"],
            [
                [label, _format_estimate(row, "mean", ".2f"), row["sd"], USAGE_LIMITS[row["measure"]]]
                for label, row in rows.items()
            ],
            f"{caption} Each person's value was limited to the clipping bound. A dash is a value that is mostly noise.",
        )
    return TableBlock(
        ["Measure", "Mean", "SD", "Lower quartile", "Median", "Upper quartile"],
        [[label, *(row[statistic] for statistic in tables.SET_USAGE.decimals)] for label, row in rows.items()],
        f"{caption} A measure that is the same for nearly everyone is suppressed.",
    )


def _build_rank_table(rank_rows: list[Row], is_private: bool) -> TableBlock:
    columns, file_name = ["Rank", "Fraction of admitted people", "Orders"], "order_set_ranks.csv"
    rows = [
        [
            row["rank"],
            row["use_rate"] and FormattedNumber(f"{row['use_rate']:.1%}", row["use_rate"]),
            row["size"] and int(row["size"]),
        ]
        for row in rank_rows
    ]
    if is_private:
        columns, file_name = [*columns, "Noise SD of the fraction", "Set number"], "order_set_numbers.csv"
        for cells, row in zip(rows, rank_rows, strict=True):
            cells += [
                row["use_rate_noise_sd"]
                and FormattedNumber(f"{row['use_rate_noise_sd']:.1%}", row["use_rate_noise_sd"]),
                row["set_number"],
            ]
    return TableBlock(columns, rows, f"Names stay at the site, in {file_name} in its work directory.")


def _build_order_set_blocks(results: OrdersResults) -> Iterator[Block]:
    panels: dict[str, list[Block]] = {}
    for site in dict.fromkeys(row["site"] for row in results.usage):
        usage = {row["measure"]: row for row in results.usage if row["site"] == site}
        rank_rows = [row for row in results.order_set_ranks if row["site"] == site]
        panels[site] = [
            _build_usage_table(usage, results.is_private),
            CollapsibleBlock("Most used order sets", [_build_rank_table(rank_rows, results.is_private)]),
        ]
    if panels:
        yield Heading("How order sets are used")
        yield PanelSelector("Site", panels)
