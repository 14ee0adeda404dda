"""The comparison dashboard: the models and prompt versions of an endpoint, side by side.

A variant is one combination of a model and a prompt version.
"""

from otel_stopreason._generation import NORMAL_OUTCOMES, Outcome
from otel_stopreason._metrics import GENERATIONS, OUTPUT_TOKENS
from otel_stopreason._monitoring.dashboards.common import (
    OUTCOME_GROUPS,
    SENT_CAP_DESCRIPTION,
    build_endpoint_url,
    build_label_variables,
    build_process_stat,
    build_service_columns,
    build_token_heatmap,
    format_legend,
)
from otel_stopreason._monitoring.dashboards.panels import (
    COUNT,
    NOT_REPORTED,
    RATIO,
    TOKENS,
    Column,
    Json,
    Row,
    Section,
    build_dashboard,
    build_graph,
    build_stat,
    build_table,
    build_variable,
    format_label_title,
)
from otel_stopreason._monitoring.dashboards.queries import (
    RANGE,
    STEP,
    Scope,
    build_variable_matchers,
    convert_value_to_label,
    fill_missing_rows,
    pin_to_range_end,
)
from otel_stopreason._monitoring.promql import build_outcome_matcher, format_label_list, get_increase_series
from otel_stopreason._monitoring.settings import Settings

_VARIANT_LABELS = ("model", "prompt_version")
_IS_ABNORMAL = build_outcome_matcher(*(set(Outcome) - NORMAL_OUTCOMES - {Outcome.ABANDONED}))
_VARIABLE_SUFFIX_BY_SIDE = {"A": "_a", "B": "_b"}
_MODEL_ONLY_NOTE = "Token counts have no prompt version, so only the model applies."
_NO_VARIANTS_TEXT = "No endpoint with two models or prompt versions was recorded"


def build_comparison_dashboard(settings: Settings) -> Json:
    """Return the dashboard `stopreason-comparison`."""
    labels = settings.endpoint_labels
    scope = Scope(build_variable_matchers(labels))
    by_variant = (*labels, *_VARIANT_LABELS)
    side_variables = [
        build_variable(
            label + suffix,
            label,
            scope.select_series(get_increase_series(GENERATIONS)),
            f"{side}: {format_label_title(label)}",
            multi=False,
        )
        for side, suffix in _VARIABLE_SUFFIX_BY_SIDE.items()
        for label in _VARIANT_LABELS
    ]
    variant_query = pin_to_range_end(scope.sum_counts(GENERATIONS, RANGE, by_variant))
    compared_endpoints = f"count by {format_label_list(labels)} ({variant_query} > 0) > 1"
    condition = f"and on {format_label_list(labels)} ({compared_endpoints})"
    stat_panels = [
        build_stat(
            "Endpoints with several variants",
            "The number of endpoints that used more than one model or prompt version in the time range.",
            f"count({compared_endpoints}) or 0 * {scope.sum_counts(GENERATIONS, RANGE)}",
            COUNT,
        ),
        build_process_stat(settings),
    ]
    legend = format_legend(["endpoint", *_VARIANT_LABELS, *settings.service_labels])
    graphs = [
        build_graph(title, description, {legend: f"{query} {condition}"}, unit, noValue=_NO_VARIANTS_TEXT)
        for title, description, query, unit in (
            (
                "Abnormal ratio",
                "The ratio of generations that were neither normal nor abandoned by the caller.",
                scope.compute_ratio(_IS_ABNORMAL, STEP, by_variant),
                RATIO,
            ),
            (
                "Generations",
                "The number of generations in each step.",
                f"{scope.sum_counts(GENERATIONS, STEP, by_variant)} > 0",
                COUNT,
            ),
            ("Sent cap", SENT_CAP_DESCRIPTION, scope.compute_mean_cap(STEP, by_variant), TOKENS),
        )
    ]
    sections = [
        Section(
            "Each variant (model and prompt version) against the others of its endpoint",
            [
                Row(3, stat_panels),
                Row(8, [_build_variant_table(scope, condition, settings)]),
                Row(10, graphs),
            ],
        ),
        Section("B against A (select both in the variables)", _build_selection_rows(scope), collapsed=True),
    ]
    description = "The models and prompt versions of an endpoint, side by side."
    return build_dashboard(
        "comparison", description, [*build_label_variables(labels), *side_variables], sections
    )


def _build_variant_table(scope: Scope, condition: str, settings: Settings) -> Json:
    by_endpoint = settings.endpoint_labels
    by_variant, by_model = (*by_endpoint, *_VARIANT_LABELS), (*by_endpoint, "model")
    generation_query = f"({scope.sum_counts(GENERATIONS, RANGE, by_variant)} > 0 {condition})"

    def sum_other_variants(matcher: str) -> str:
        variant_query, endpoint_query = (
            scope.sum_counts_or_zero(GENERATIONS, RANGE, grouping_labels, matcher)
            for grouping_labels in (by_variant, by_endpoint)
        )
        return f"({endpoint_query} - on {format_label_list(by_endpoint)} group_right () {variant_query})"

    def build_ratio_column(title: str, width: int, query: str, red_from: float | None = None) -> Column:
        return Column(title, width, query=f"({query}) and {generation_query}", unit=RATIO, red_from=red_from)

    other_ratio = f"{sum_other_variants(_IS_ABNORMAL)} / ({sum_other_variants('')} > 0)"
    difference_query = f"{scope.compute_ratio(_IS_ABNORMAL, RANGE, by_variant)} - {other_ratio}"
    mean_tokens = (
        f"0 * {generation_query} + on {format_label_list(by_model)} group_left ()"
        f" {scope.compute_mean_tokens(RANGE, by_model)}"
    )
    mean_queries = {"mean_cap": scope.compute_mean_cap(RANGE, by_variant), "mean_tokens": mean_tokens}
    label_queries = [
        fill_missing_rows(convert_value_to_label(query, label, by_variant), generation_query, by_variant)
        for label, query in mean_queries.items()
    ]
    columns = [
        Column("Endpoint", 210, label="endpoint", url=build_endpoint_url(settings)),
        Column("Model", 160, label="model"),
        Column("Prompt", 80, label="prompt_version"),
        build_ratio_column("Difference", 115, difference_query, red_from=settings.truncated or None),
        *[
            build_ratio_column(group.title, 95, scope.compute_ratio(group.matcher, RANGE, by_variant))
            for group in OUTCOME_GROUPS
        ],
        Column("Cap", 70, label="mean_cap"),
        Column("Mean tokens", 110, label="mean_tokens"),
        Column("Generations", 105, query=generation_query),
        *build_service_columns(settings),
    ]
    description = (
        "Difference is the variant's ratio of abnormal outcomes minus that of the endpoint's other variants. "
        "Mean tokens is by model."
    )
    return build_table(
        "Models and prompt versions", description, columns, "Difference", label_queries, _NO_VARIANTS_TEXT
    )


def _build_selection_rows(scope: Scope) -> list[Row]:
    """Return the panels for the variants that the variables of A and B select."""
    variant_scopes, model_scopes = (
        {
            side: Scope(f"{scope.matchers}, {build_variable_matchers(labels, suffix)}")
            for side, suffix in _VARIABLE_SUFFIX_BY_SIDE.items()
        }
        for labels in (_VARIANT_LABELS, ["model"])
    )
    selection_a, selection_b = (
        f'label_replace(vector(1), "selection", "$model{suffix} $prompt_version{suffix}", "", "")'
        for suffix in _VARIABLE_SUFFIX_BY_SIDE.values()
    )

    def build_difference_stat(title: str, description: str, query: str, unit: str) -> Json:
        query = f"{query} and on () ({selection_a} unless {selection_b})"
        return build_stat(title, description, query, unit, noValue="Select A and B")

    difference_stats = [
        build_difference_stat(
            f"{group.title}, B minus A",
            f"The difference between the ratios of generations {group.description}.",
            " - ".join(variant_scopes[side].compute_ratio(group.matcher, RANGE) for side in "BA"),
            RATIO,
        )
        for group in OUTCOME_GROUPS
    ]
    mean_a, mean_b = (model_scopes[side].compute_mean_tokens(RANGE) for side in "AB")
    token_ratio_stat = build_difference_stat(
        "Mean tokens, B over A",
        f"The factor by which B's outputs are longer than A's. {_MODEL_ONLY_NOTE}",
        f"({mean_b}) / ({mean_a} > 0)",
        "none",
    )
    return [
        Row(3, [*difference_stats, token_ratio_stat], (5, 5, 5, 5, 4)),
        Row(
            3,
            [
                stat_panel
                for side in _VARIABLE_SUFFIX_BY_SIDE
                for stat_panel in _build_side_stats(side, variant_scopes[side], model_scopes[side])
            ],
        ),
        Row(6, [_build_outcome_table(side, variant_scopes[side]) for side in _VARIABLE_SUFFIX_BY_SIDE]),
        Row(
            8,
            [
                build_token_heatmap(f"{side}: Output tokens", model_scopes[side])
                for side in _VARIABLE_SUFFIX_BY_SIDE
            ],
        ),
    ]


def _build_side_stats(side: str, variant_scope: Scope, model_scope: Scope) -> list[Json]:
    bucket_query = model_scope.sum_raw_increase(f"{OUTPUT_TOKENS.series}_bucket", RANGE, ["le"])
    token_stats = [
        ("Mean tokens", "Output tokens per generation.", model_scope.compute_mean_tokens(RANGE)),
        (
            "95th percentile",
            "Output tokens, interpolated in a bucket.",
            f"histogram_quantile(0.95, {bucket_query}) >= 0",
        ),
    ]
    return [
        build_stat(
            f"{side}: Generations",
            "The number of generations.",
            variant_scope.sum_counts(GENERATIONS, RANGE),
            COUNT,
        ),
        *[
            build_stat(
                f"{side}: {title}",
                f"{description} {_MODEL_ONLY_NOTE}",
                query,
                "none",
                decimals=0,
                noValue=NOT_REPORTED,
            )
            for title, description, query in token_stats
        ],
    ]


def _build_outcome_table(side: str, scope: Scope) -> Json:
    outcome_query, total_query = (
        scope.sum_counts(GENERATIONS, RANGE, grouping_labels) for grouping_labels in (["outcome"], [])
    )
    columns = [
        Column("Outcome", label="outcome"),
        Column("Ratio", 90, query=f"({outcome_query} > 0) / scalar({total_query})", unit=RATIO),
    ]
    return build_table(f"{side}: Outcomes", "The ratio of each outcome.", columns, "Ratio")
