<?xml version="1.0" encoding="UTF-8"?>
{% set failed = summary.verdict == "fail" %}
{% set faulty = summary.stages | selectattr("corruption.events") | list if failed else [] %}
{% set counts %}tests="{{ summary.stages | length + 1 }}" failures="{{ faulty | length + failed | int }}" errors="{{ (summary.verdict == "inconclusive") | int }}" time="{{ summary.seconds | round(3) }}"{% endset %}
<testsuites {{ counts }}>
  <testsuite name="toolsoak {{ summary.kind }}" {{ counts }} skipped="0" timestamp="{{ summary.started_at }}">
    <testcase classname="toolsoak" name="verdict" time="0">
      {% if summary.verdict != "pass" %}
      {% set tag = "failure" if failed else "error" %}
      <{{ tag }} type="{{ summary.verdict }}" message="{{ summary.headline }}">{{ summary.reasons | join("\n") }}</{{ tag }}>
      {% endif %}
      <system-out>{{ ([summary.headline] + summary.reasons + summary.notes) | join("\n") }}</system-out>
    </testcase>
    {% for stage in summary.stages %}
    <testcase classname="toolsoak.stages" name="{{ stage.name }}" time="{{ stage.seconds }}">
      {% if stage in faulty %}
      <failure type="corrupt" message="{{ stage.corruption.events }} of {{ stage.judged }} corrupt at concurrency {{ stage.concurrency }}"/>
      {% endif %}
      <system-out>{% for outcome, count in stage.outcomes.items() %}{{ count }} {{ outcome }}{{ ", " if not loop.last }}{% endfor %}</system-out>
    </testcase>
    {% endfor %}
  </testsuite>
</testsuites>
