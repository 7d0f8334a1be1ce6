"""Writes dashboards/toolsoak.json. Run `python grafana/generate.py` after a change here."""

from pathlib import Path

from grafana_foundation_sdk.builders import barchart, bargauge, common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

TARGET = Path(__file__).parent / "dashboards" / "toolsoak.json"
SOURCE = style.DataSourceRef("prometheus", "${datasource}")
RUN = 'run="$run"'
CORRUPT, MISMATCH, ERROR = (f'outcome="{name}"' for name in ("corrupt", "mismatch", "error"))
JUDGED = 'outcome=~"clean|corrupt|mismatch"'
#: As in the report's chart: later visits to a level would mix uptime into the curve.
FIRST_VISIT = 'stage!~"reference|soak|confirm-.*|heavy-alone|recovery|.*-again.*"'
COLOURS = {"clean": "green", "corrupt": "red", "mismatch": "yellow", "error": "purple", "truncated": "blue"}


# Queries. They use no recording rule, so the dashboard works on any Prometheus that scrapes the run.


def ours(name, *matchers):
    return f"toolsoak_{name}{{{', '.join([RUN, *matchers])}}}"


def final(name, *matchers):
    """The latest value in the time range. It outlives the run, and is exact where increase() extrapolates."""
    return f"last_over_time({ours(name, *matchers)}[$__range])"


def per_second(name, *matchers):
    return f"rate({ours(name, *matchers)}[$__rate_interval])"


def share(count, events, *matchers, by=None):
    """Of the judged responses. Where there is none, there is no value."""
    total = f"sum by ({by}) " if by else "sum"
    part, whole = (f"{total}({count('responses_total', outcomes, *matchers)})" for outcomes in (events, JUDGED))
    return f"{part} / ({whole} > 0)"


def vllm(name):
    return f'vllm:{name}{{job="$server_job"}}'


def vllm_rate(name):
    return f"sum(rate({vllm(name)}[$__rate_interval]))"


def query(expr, legend, ref="A"):
    return prometheus.Dataquery().datasource(SOURCE).expr(expr).legend_format(legend).ref_id(ref)


# Panels


def panel(builder, title, description, unit, width, height):
    return builder.title(title).description(description).datasource(SOURCE).unit(unit).span(width).height(height)


def steps(colour, *above):
    thresholds = [model.Threshold(None, colour), *(model.Threshold(*step) for step in above)]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def fixed(colour):
    return dashboard.FieldColor().mode(model.FieldColorModeId.FIXED).fixed_color(colour)


def latest():
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def coloured(builder):
    """Outcomes have the colours that they have in the report."""
    for name, colour in COLOURS.items():
        builder.override_by_name(name, [model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})])
    return builder


def figure(title, description, unit, width, **queries):
    built = panel(stat.Panel(), title, description, unit, width, 4).reduce_options(latest()).no_value("–")
    built.graph_mode(style.BigValueGraphMode.NONE).color_mode(style.BigValueColorMode.VALUE).thresholds(steps("text"))
    return built.targets([query(expr, name, name).instant() for name, expr in queries.items()])


def graph(title, description, unit, width, queries):
    legend = common.VizLegendOptions().show_legend(True).display_mode(style.LegendDisplayMode.LIST)
    built = panel(timeseries.Panel(), title, description, unit, width, 8).min(0).fill_opacity(8)
    built.legend(legend.placement(style.LegendPlacement.BOTTOM))
    built.tooltip(common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI))
    return built.targets([query(expr, name, chr(ord("A") + at)) for at, (name, expr) in enumerate(queries.items())])


def bars(title, description, unit, legend, expr):
    built = panel(bargauge.Panel(), title, description, unit, 8, 8).min(0).no_value("none").color_scheme(fixed("red"))
    built.orientation(style.VizOrientation.HORIZONTAL).display_mode(style.BarGaugeDisplayMode.BASIC)
    return built.reduce_options(latest()).with_target(query(f"sort_desc({expr})", legend).instant())


def latency(title, description, name):
    def quantile(rank):
        return f"histogram_quantile({rank}, sum by (le) ({per_second(f'{name}_seconds_bucket')}))"

    return graph(title, description, "s", 8, {"median": quantile(0.5), "99th percentile": quantile(0.99)})


def top_row():
    verdicts = {"running": "blue", "pass": "green", "fail": "red", "inconclusive": "yellow"}
    flags = [final("verdict", f'verdict="{name}"') for name in verdicts]
    number = " + ".join(f"{at} * max({flag})" for at, flag in enumerate(flags) if at)
    words = {str(at): model.ValueMappingResult(name.upper(), verdicts[name]) for at, name in enumerate(verdicts)}
    verdict = figure("Verdict", "Provisional until the run ends.", "none", 5, verdict=number)
    yield verdict.mappings([model.ValueMap(words)]).color_mode(style.BigValueColorMode.BACKGROUND)
    any_is_red = steps("green", (1e-12, "red"))
    text = "Corrupt among judged (clean, corrupt and mismatch) responses, over the whole run."
    yield figure("Corruption rate", text, "percentunit", 5, rate=share(final, CORRUPT)).thresholds(any_is_red)
    baseline = f"max({final('baseline_corruption_ratio')})"
    text = "The corruption rate at concurrency 1, before any load."
    yield figure("Baseline", text, "percentunit", 4, rate=baseline).thresholds(any_is_red)
    text = "The concurrency from which faults rise. It is settled when the run ends."
    onset = figure("Onset", text, "none", 4, onset=f"max({final('onset_concurrency')})")
    yield onset.mappings([model.ValueMap({"0": model.ValueMappingResult("none shown", "text")})]).thresholds(any_is_red)
    levels = {name: f"max({final(f'{name}_concurrency')})" for name in ("target", "actual")}
    yield figure("Concurrency", "The stage's level, and the requests in flight.", "none", 6, **levels)


def rate_by_level():
    def convert(kind):
        conversions = [{"targetField": "concurrency", "destinationType": kind}]
        return model.DataTransformerConfig("convertFieldType", options={"conversions": conversions})

    text = "The first visit to each level. The report adds confidence bounds."
    built = panel(barchart.Panel(), "Corruption by concurrency", text, "percentunit", 8, 8).min(0).axis_soft_max(0.01)
    expr = share(final, CORRUPT, FIRST_VISIT, by="concurrency")
    built.with_target(query(expr, "corrupt").instant().format(PromQueryFormat.TABLE))
    # A label is text, and would put 128 before 16.
    in_order = model.DataTransformerConfig("sortBy", options={"sort": [{"field": "concurrency"}]})
    built.transformations([convert("number"), in_order, convert("string")]).x_field("concurrency")
    return built.color_scheme(fixed("red")).legend(common.VizLegendOptions().show_legend(False))


def faults():
    yield rate_by_level()
    errors = f"sum({per_second('responses_total', ERROR)}) / (sum({per_second('responses_total')}) > 0)"
    rates = {"corrupt": share(per_second, CORRUPT), "mismatch": share(per_second, MISMATCH), "error": errors}
    yield coloured(graph("Faults over time", "The marks are the stages.", "percentunit", 16, rates).axis_soft_max(0.01))
    for title, label in (("Symptoms", "symptom"), ("Boundaries", "boundary")):
        counts = f"sum by ({label}) ({final('findings_total')}) > 0"
        yield bars(title, "Findings. One response can have several.", "none", f"{{{{{label}}}}}", counts)
    by_family = share(final, CORRUPT, by="family")
    yield bars("Corruption by family", "Over the whole run.", "percentunit", "{{family}}", by_family)


def server():
    queue = {name: f"sum({vllm(f'num_requests_{name}')})" for name in ("running", "waiting")}
    yield graph("Running and waiting", "Summed over engines and replicas.", "none", 6, queue)
    yield graph("KV cache in use", "The fullest.", "percentunit", 6, {"in use": f"max({vllm('kv_cache_usage_perc')})"})
    yield graph("Preemptions", "A second.", "none", 6, {"preemptions": vllm_rate("num_preemptions_total")})
    accepted, drafted = (vllm_rate(f"spec_decode_num_{name}_tokens_total") for name in ("accepted", "draft"))
    text = "Accepted among drafted tokens. Empty when speculation is off."
    yield graph("Speculative acceptance", text, "percentunit", 6, {"accepted": f"{accepted} / ({drafted} > 0)"})


def speed():
    yield latency("Time to first token", "From sending a streamed request.", "time_to_first_token")
    text = "(Duration − time to first token) / (output tokens − 1)."
    yield latency("Time per output token", text, "time_per_output_token")
    yield latency("Duration", "From sending a request to the end of its response.", "response_duration")
    outcomes = {"{{outcome}}": f"sum by (outcome) ({per_second('responses_total')})"}
    yield coloured(graph("Responses a second", "By outcome.", "none", 12, outcomes))
    tokens = {"{{kind}}": f"sum by (kind) ({per_second('tokens_total')})"}
    yield graph("Tokens a second", "By the server's count.", "none", 12, tokens)


def generator():
    levels = {name: f"max({ours(f'{name}_concurrency')})" for name in ("target", "actual")}
    yield graph("Concurrency held", "The two lines part when a stage drains or the generator lags.", "none", 10, levels)
    cpus = {"worker {{worker}}": f"max by (worker) ({ours('worker_cpu_ratio')})"}
    yield graph("Worker CPU", "Of one core. Above 90%, add workers.", "percentunit", 10, cpus).axis_soft_max(1)
    yield graph("Workers", "Those that take part.", "none", 4, {"workers": f"max({ours('workers')})"}).decimals(0)


def variable(name, label, expr):
    built = dashboard.QueryVariable(name).label(label).datasource(SOURCE).query(expr).sort(model.VariableSort.DISABLED)
    return built.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)


def build():
    newest_first = "sort_desc(max by (run) (last_over_time(toolsoak_start_timestamp_seconds[$__range])))"
    stages = dashboard.AnnotationQuery().name("Stages").datasource(SOURCE).enable(True).icon_color("blue").step("2s")
    board = (
        dashboard.Dashboard("toolsoak")
        .uid("toolsoak")
        .description("Tool-call corruption beside the server's own load.")
        .tags(["toolsoak", "vllm"])
        .time("now-30m", "now")
        .refresh("5s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
        .with_variable(variable("run", "Run", f"query_result({newest_first})").regex('/run="([^"]+)"/'))
        .with_variable(variable("server_job", "vLLM job", "label_values(vllm:num_requests_running, job)"))
        .annotation(stages.expr(f"{ours('stage_active')} == 1").title_format("{{stage}}"))
    )
    rows = {"": top_row, "Faults": faults, "vLLM": server, "Latency and throughput": speed, "Load generator": generator}
    for title, panels in rows.items():
        if title:
            board.with_row(dashboard.Row(title))
        for one in panels():
            board.with_panel(one)
    built = board.build()
    for number, one in enumerate(built.panels, 1):
        one.id_val = number
    return JSONEncoder(sort_keys=True, indent=1).encode(built) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build())
