"""Evaluates rule groups on simulated processes, with `promtool test rules`."""

import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from tests.support.external import ROOT
from tests.support.monitoring_servers import find_installed_program

SHIPPED_GROUPS = yaml.safe_load((ROOT / "alerts/rules.yml").read_text())["groups"]

_LABEL_PATTERN = r'\w+="(?:[^"\\]|\\.)*"'


class Alert(NamedTuple):
    labels: dict
    annotations: dict


class Evaluation(NamedTuple):
    alerts: list[Alert]
    """The alerts that fire in the last minute."""
    results: list
    """For each query, its samples as pairs of labels and value."""


def get_rule_name(rule):
    return rule.get("record") or rule["alert"]


def find_recorded_inputs(expression):
    """Return the names of the recorded series that `expression` reads."""
    return set(re.findall(r"stopreason:[\w:]+", expression))


def select_rules(groups, *names, signal=None, keeps_annotations=True):
    """Return `groups` with only the rules named `names` and their inputs, to reduce evaluation time.

    `signal` also drops the rules of other signals.
    """
    required_names, selected_groups = set(names), []
    for group in reversed(groups):
        rules = [
            {key: value for key, value in rule.items() if keeps_annotations or key != "annotations"}
            for rule in group["rules"]
            if get_rule_name(rule) in required_names
            and (signal is None or rule.get("labels", {}).get("signal", signal) == signal)
        ]
        required_names.update(
            *[find_recorded_inputs(f"{rule['expr']} {rule.get('annotations')}") for rule in rules]
        )
        if rules:
            selected_groups.insert(0, group | {"rules": rules})
    return selected_groups


def evaluate_rules(version, groups, processes, queries=()):
    """Evaluate `groups` every minute until the last scrape of the first process, and return an `Evaluation`.

    A query is an expression to evaluate at the end, or a pair of expression and minute. `ALL` is replaced
    by the total duration. promtool prints only unexpected results, so every check expects nothing.
    """
    scrape_seconds = processes[0].scrape_seconds
    end_minute = (len(processes[0].scrapes) - 1) * scrape_seconds // 60
    rules = [rule for group in groups for rule in group["rules"]]
    expressions = "\n".join(rule["expr"] for rule in rules)
    timed_queries = [(query, end_minute) if isinstance(query, str) else query for query in queries]
    timed_queries = [(query.replace("ALL", f"{end_minute}m"), minute) for query, minute in timed_queries]
    test_case = {
        "interval": f"{scrape_seconds}s",
        "input_series": [
            series
            for process in processes
            for series in process.build_input_series()
            if series["series"].partition("{")[0] in expressions
        ],
        "alert_rule_test": [
            {"alertname": name, "eval_time": f"{end_minute}m"}
            for name in {rule.get("alert") for rule in rules}
            if name
        ],
        "promql_expr_test": [
            {"expr": f'label_replace({query}, "index", "{index}", "", "")', "eval_time": f"{minute}m"}
            for index, (query, minute) in enumerate(timed_queries)
        ],
    }
    output = _run_promtool(version, groups, test_case)
    alerts = [
        Alert(_parse_labels(labels), _parse_labels(annotations))
        for labels, annotations in re.findall(r"Labels:(.*)\n\s*Annotations:(.*)", output)
    ]
    results = [[] for _ in queries]
    for line in re.findall(r"got: (\S*\{.*)", output):
        for label_text, value in re.findall(rf"\{{((?:{_LABEL_PATTERN},? ?)*)\}} ([^,\s]+)", line):
            labels = _parse_labels(label_text)
            results[int(labels.pop("index"))].append((labels, float(value)))
    return Evaluation(alerts, results)


def _run_promtool(version, groups, test_case):
    with tempfile.TemporaryDirectory() as directory:
        rules_path, test_path = Path(directory, "rules.yml"), Path(directory, "test.yml")
        rules_path.write_text(yaml.safe_dump({"groups": groups}))
        document = {
            "rule_files": [str(rules_path)],
            "evaluation_interval": "1m",
            "group_eval_order": [group["name"] for group in groups],
            "tests": [test_case],
        }
        test_path.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
        command = [find_installed_program(version, "promtool"), "test", "rules", test_path]
        result = subprocess.run(command, capture_output=True, text=True)
    output = result.stdout + result.stderr
    assert "SUCCESS" in output or "got:" in output, output[-3000:]
    assert not re.search(r"err(or)?:|error expanding", output), output[-3000:]
    return output


def _parse_labels(text):
    label_pairs = (label_pair.split("=", 1) for label_pair in re.findall(_LABEL_PATTERN, text))
    return {name: json.loads(value) for name, value in label_pairs}
