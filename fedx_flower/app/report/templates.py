"""The pages, as Jinja templates. They are in a module because Flower's app bundle takes no HTML."""

from fedx_flower.app.report.style import STYLE

_BASE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{{ title }}</title>
<style>{% include "style" %}</style>
</head>
<body>
<h1>{{ title }}</h1>
{% block body %}{% endblock %}
</body>
</html>
"""

_PARTS = """
{% macro card(label, value, note="") %}
<div><dt>{{ label }}</dt><dd>{{ value }}<small>{{ note }}</small></dd></div>
{% endmacro %}

{% macro image(data, kind, alt) %}
<img alt="{{ alt }}" src="data:image/{{ kind }};base64,{{ data|base64 }}">
{% endmacro %}

{% macro bar(whole, parts, spare=false) %}
<td class="drawn{{ ' spare' if spare }}"><div class="bar">
{%- for part in parts %}<i style="width:{{ (part / (whole or 1))|percent }}"></i>{% endfor -%}
</div></td>
{% endmacro %}

{% macro head(name, variant="") %}
<th scope="row"><span>{{ name }}{% if variant %} <small>{{ variant }}</small>{% endif %}</span></th>
{% endmacro %}

{% macro traffic_head(what) %}
<thead><tr><th>{{ what }}</th><th><i class="key"></i>Up</th><th><i class="key down"></i>Down</th>
<th class="spare">In all</th><th class="drawn"></th></tr></thead>
{% endmacro %}

{% macro traffic(up, down, most) %}
<td>{{ up|size }}</td><td>{{ down|size }}</td><td class="spare">{{ (up + down)|size }}</td>
{{ bar(most, [up, down]) }}
{% endmacro %}

{% macro clients(run) %}
{% set clients = run.clients %}
{% set most = clients.values()|map(attribute="bytes_total")|max %}
<div class="long"><table>{{ traffic_head("Client") }}<tbody>
{% for name, sent in clients.items() %}
<tr>{{ head(name) }}{{ traffic(sent.bytes_up, sent.bytes_down, most) }}</tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}

{% macro layers(run, layers) %}
{% set by_weight = run.summary and run.summary.kept_weights %}
{% set sized = layers[0].size is not none %}
{% set scored = layers|selectattr("outlines")|list %}
{% set scorer = run.settings.get("prune.scorer", "lrp") %}
{% set score = {"magnitude": "Magnitude", "random": "Random score"}.get(scorer, "Relevance") %}
<p class="soft">
{% if by_weight %}
This method prunes single weights. It scores no units, and its model keeps its shape.
{% else %}
Units are filters, neurons or heads. Layers that must keep the same units share a line.
{% endif %}
{% if scored %}
Each profile has the layer's units by falling score ({{ scorer }}): blue were kept, and grey cut.
{% endif %}
</p>
<div class="long"><table>
<thead><tr><th>Layer</th><th>{{ "Weights" if by_weight else "Units" }} kept</th>
{% if sized %}
<th class="spare">Share</th><th class="drawn{{ ' spare' if scored }}"></th>
{% endif %}
{% if scored %}<th>{{ score }} kept</th><th class="drawn">Profile</th>{% endif %}
</tr></thead><tbody>
{% for layer in layers %}
<tr>{{ head(layer.name) }}<td>{{ "{:,}".format(layer.kept) }}
{% if sized %}
<span class="soft">of {{ "{:,}".format(layer.size) }}</span></td>
<td class="spare">{{ (layer.kept / (layer.size or 1))|percent(0) }}</td>
{{ bar(layer.size, [layer.kept], spare=scored) }}
{% else %}
</td>
{% endif %}
{% if layer.outlines %}
<td>{{ layer.relevance_kept|percent(0) }}</td>
<td class="drawn"><svg viewBox="0 0 200 20" preserveAspectRatio="none" aria-hidden="true">
{%- for outline in layer.outlines %}<path d="{{ outline }}"/>{% endfor %}</svg></td>
{% elif scored %}
<td></td><td></td>
{% endif %}
</tr>
{% endfor %}
</tbody></table></div>
{% endmacro %}

{% macro answer(sample, answer, when) %}
<figure>{{ image(answer.heat, "jpeg", "Heat map: " ~ when) }}
<figcaption><small>{{ when }}</small>
{% for name, chance in answer.classes.items() %}
{% set right = name in sample.classes %}
<span{% if not right %} class="wrong"{% endif %}>{{ "✓" if right else "✗" }}&nbsp;
{{- name }} {{ chance|percent(0) }}</span>
{% else %}
<span>no class</span>
{% endfor %}
</figcaption></figure>
{% endmacro %}

{% macro samples(samples) %}
<p class="soft">Validation tiles, with the model's answers at the moment of the cut, before any
further training. Red speaks for the tile's true classes and blue against. Each map has its own
scale.</p>
<div class="samples">
{% for sample in samples %}
<div class="sample">
<figure>{{ image(sample.tile, "jpeg", "Tile") }}<figcaption><small>Truth</small>
{% for name in sample.classes %}<b>{{ name }}</b>{% endfor %}</figcaption></figure>
{{ answer(sample, sample.before, "Before the cut" if sample.after else "Uncut") }}
{% if sample.after %}{{ answer(sample, sample.after, "After the cut") }}{% endif %}
</div>
{% endfor %}
</div>
{% endmacro %}

{% macro faults(run) %}
{% for round in run.rounds if round.left_out or not round.trained %}
{% if loop.first %}<div class="warning"><ul>{% endif %}
{% if not round.trained %}<li>Round {{ round.round }} was not trained.</li>{% endif %}
{% for reason in round.left_out %}<li>Round {{ round.round }} left out {{ reason }}</li>{% endfor %}
{% if loop.last %}</ul></div>{% endif %}
{% endfor %}
{% endmacro %}

{% macro settings(run) %}
<dl class="settings">
{% for key, value in run.settings.items() %}
<div><dt>{{ key }}</dt><dd>{{ value|setting }}</dd></div>
{% endfor %}
</dl>
{% endmacro %}
"""

_RUN = """{% extends "base" %}
{% import "parts" as parts %}
{% block body %}
{% set now, summary = run.latest, run.summary %}
<p class="soft">A federated run{% for key in ["method", "model.name", "data.name", "clients"]
  if key in run.settings %} · {{ run.settings[key] }}{{ " clients" if key == "clients" }}
{%- endfor %}</p>
{% if summary and summary.failure %}
<div class="warning"><b>This run failed.</b> {{ summary.failure }}</div>
{% elif not summary %}
<div class="warning"><b>This run has not finished</b>, so it has no test score. Rounds so far:
{{ run.rounds|length }} of {{ run.settings.get("num-server-rounds", "?") }}.</div>
{% endif %}
{% if now %}
<dl class="cards">
{% for key, name in metrics.items() if "val_" ~ key in now.scores %}
{% set validation = now.scores["val_" ~ key]|percent(2) %}
{% if key in now.scores %}
{{ parts.card("Test " ~ name, now.scores[key]|percent(2), "validation " ~ validation) }}
{% else %}
{{ parts.card("Validation " ~ name, validation) }}
{% endif %}
{% if key == now.metric and "personal_" ~ key in now.scores %}
{% set validation = now.scores.get("personal_val_" ~ key) %}
{{ parts.card("Clients' own models", now.scores["personal_" ~ key]|percent(2),
  "test " ~ name ~ ("" if validation is none else "; validation " ~ validation|percent(2))) }}
{% endif %}
{% endfor %}
{{ parts.card("Bytes sent", now.bytes_total|size,
  now.bytes_up|size ~ " up, " ~ now.bytes_down|size ~ " down") }}
{{ parts.card("Fewer than dense", now.times_fewer|times,
  now.bytes_dense|size ~ " if dense") }}
{{ parts.card("Parameters kept", now.params_kept|amount,
  (now.params_kept / now.params_dense)|percent ~ " of " ~ now.params_dense|amount) }}
{% if summary and summary.personal_density is not none %}
{{ parts.card("Personal weights kept", summary.personal_density|percent, "mean of the clients") }}
{% endif %}
{% if summary %}{{ parts.card("Time", summary.seconds|duration, summary.hardware) }}{% endif %}
</dl>
{% if summary and summary.data %}<p><b>Data.</b> {{ summary.data }}</p>{% endif %}
{% if now.cut %}<p><b>The cut.</b> {{ now.cut }}</p>{% endif %}
{% endif %}
{{ parts.faults(run) }}

{% if plots %}
<h2>Round by round</h2>
<div class="plots">
{% for plot in plots %}
<div><h3>{{ plot.title }}</h3>{{ parts.image(plot.svg, "svg+xml", plot.title) }}</div>
{% endfor %}
</div>
{% endif %}

{% if run.clients %}<h2>Traffic by client</h2>{{ parts.clients(run) }}{% endif %}
{% if detail.layers %}<h2>What each layer kept</h2>{{ parts.layers(run, detail.layers) }}{% endif %}

{% if summary and summary.per_class %}
<h2>Results by class</h2>
<p class="soft">On the test split.
{% if "f1_micro" in summary.scores and "f1_macro" in summary.scores %}
Over all classes, micro F1 is {{ summary.scores.f1_micro|percent }} and macro F1
{{ summary.scores.f1_macro|percent }}.
{% endif %}
</p>
<div class="long"><table>
<thead><tr><th>Class</th><th class="spare">Tiles</th><th>F1</th>
<th>{{ "Accuracy" if summary.metric == "accuracy" else "Average precision" }}</th>
<th class="drawn"></th></tr></thead><tbody>
{% for name, scores in summary.per_class.items() %}
<tr>{{ parts.head(name) }}<td class="spare">{{ "{:,}".format(scores.positives) }}</td>
{% if scores.positives %}
<td>{{ scores.f1|percent }}</td><td>{{ scores.score|percent }}</td>
{{ parts.bar(1, [scores.score]) }}
{% else %}
<td></td><td></td><td></td>
{% endif %}
</tr>
{% endfor %}
</tbody></table></div>
{% endif %}

{% if detail.samples or detail.note %}<h2>Heat maps</h2>{% endif %}
{% if detail.samples %}{{ parts.samples(detail.samples) }}{% endif %}
{% if detail.note %}<p>{{ detail.note }}</p>{% endif %}
{% if run.settings %}<h2>Settings</h2>{{ parts.settings(run) }}{% endif %}
{% endblock %}
"""

_COMPARISON = """{% extends "base" %}
{% import "parts" as parts %}
{% block body %}
{% set gaps = comparison.rows|sum(attribute="gaps", start=[]) %}
{% set done = comparison.rows|sum(attribute="runs", start=[])|length %}
<p class="soft">A comparison of federated runs · {{ done }} of {{ done + gaps|length }} finished</p>
{% if gaps %}
<div class="warning"><b>These runs count in no figure:</b><ul>
{% for gap in gaps|sort(attribute="state") %}
<li>{{ gap.folder }}: <b>{{ gap.state }}</b>. {{ gap.why }}</li>
{% endfor %}
</ul></div>
{% endif %}
{% for run in comparison.rows|sum(attribute="failed_runs", start=[]) %}
{% if loop.first %}
<div class="warning"><b>These runs failed, and their scores count:</b><ul>
{% endif %}
<li>{{ run.path.name }}: {{ run.summary.failure }}</li>
{% if loop.last %}</ul></div>{% endif %}
{% endfor %}

<h2>Results</h2>
<p class="soft">Means over the seeds, ± their sample standard deviation.
{% if columns|selectattr("title", "eq", "Personal models, %")|list %}
Personal models are the clients' own, on the test split; the other scores are the global model's.
Its parameters are the union of their masks.
{% endif %}
</p>
<div class="scroll"><table class="results">
<thead><tr>
{% for column in columns %}
<th class="{{ column.kind }}">{{ column.title }}</th>
{% endfor %}
</tr></thead><tbody>
{% for row in comparison.rows %}
{% set line = loop.index0 %}
<tr>{{ parts.head(row.name, row.variant) }}
{% for column in columns[1:] %}
{% set is_marked = column.kind == "seeds" and (row.gaps or row.failed_runs) %}
<td class="{{ column.kind }}{{ ' wrong' if is_marked }}">
{{- column.cells[line] }}</td>
{% endfor %}
</tr>
{% endfor %}
</tbody></table></div>

{% for plot in plots %}
<h2>{{ plot.title }}</h2>
<div class="scroll wide">{{ parts.image(plot.svg, "svg+xml", plot.title) }}</div>
{% endfor %}

{% if details %}
<h2>Traffic by direction</h2>
<div class="scroll"><table>{{ parts.traffic_head("Name") }}<tbody>
{% for row in comparison.finished %}
<tr>{{ parts.head(row.name, row.variant) }}
{{ parts.traffic(row.mean("bytes_up"), row.mean("bytes_down"), most_bytes) }}</tr>
{% endfor %}
</tbody></table></div>
{% endif %}

{% if by_class %}<h2>Results by class</h2>{% endif %}
{% for (metric, classes), lines in by_class.items() %}
<p class="soft">{{ "Accuracy" if metric == "accuracy" else "Average precision" }} on the test split,
in percent. The lower it is, the deeper its shade.</p>
<div class="scroll"><table class="classes">
<thead><tr><th>Name</th>{% for name in classes %}<th><span>{{ name }}</span></th>{% endfor %}</tr>
</thead><tbody>
{% for row, scores in lines %}
<tr>{{ parts.head(row.name, row.variant) }}
{% for score in scores %}
{% if score is none %}
<td></td>
{% else %}
<td style="background:rgb(224 138 30/{{ (0.8 * (1 - score) ** 0.75)|percent(0) }})">
{{- "%.0f"|format(100 * score) }}</td>
{% endif %}
{% endfor %}
</tr>
{% endfor %}
</tbody></table></div>
{% endfor %}

{% if details %}
<h2>Clients, layers and heat maps</h2>
<p class="soft">Open a row to see its first finished seed.</p>
{% endif %}
{% for row, detail in details %}
{% set run = row.runs[0] %}
<details><summary>{{ row.name }} <small>{{ row.variant }}</small></summary>
<p class="soft">{{ run.path.name }} · {{ run.summary.data }}</p>
{% if run.summary.cut %}<p>{{ run.summary.cut }}</p>{% endif %}
{{ parts.faults(run) }}
{% if detail.note %}<p>{{ detail.note }}</p>{% endif %}
{% if detail.samples %}<h3>Heat maps</h3>{{ parts.samples(detail.samples) }}{% endif %}
{% if detail.layers %}<h3>What each layer kept</h3>{{ parts.layers(run, detail.layers) }}{% endif %}
{% if run.clients %}<h3>Traffic by client</h3>{{ parts.clients(run) }}{% endif %}
{% if run.settings %}<h3>Settings</h3>{{ parts.settings(run) }}{% endif %}
</details>
{% endfor %}
{% endblock %}
"""

TEMPLATES = {"style": STYLE, "base": _BASE, "parts": _PARTS, "run": _RUN, "comparison": _COMPARISON}
