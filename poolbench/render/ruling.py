"""What `compare` says."""

from xml.etree import ElementTree

from poolbench.analysis.gates import UNCHANGED, Ruling
from poolbench.render.blocks import Block, Headline, Table, counted, printable
from poolbench.render.summary import by_setting, differences, method
from poolbench.results.metrics import METRICS


def answer_for_versions(ruling: Ruling) -> str:
    """The answer when a newer report is judged against an older one."""
    metric = METRICS[ruling.metric]
    if failed := [check for check in ruling.checks if not check.passed]:
        rest = f", and {counted(len(failed) - 1, 'more check')} failed" if failed[1:] else ""
        return f"The newer report fails on {failed[0].name} ({failed[0].reason}){rest}."
    if ruling.gate == "better":
        return f"On {metric.title}, every operator is better than in the older report."
    if sum(check.reason == UNCHANGED for check in ruling.checks) == len(ruling.comparisons):
        return f"Every operator's {metric.title} is unchanged."
    return f"On {metric.title}, no operator has lost more than {metric.show_margin(ruling.margin)}."


def changes(ruling: Ruling) -> list[Block]:
    """A newer report's differences from an older one."""
    tables = [differences(name, pairs, versions=True) for name, pairs in by_setting(ruling.comparisons).items()]
    notes = [f"Note: {note}." for note in ruling.notes]
    return [Headline(ruling.answer), *tables, *notes, *method(ruling.comparisons, ruling.metric, ruling.margin)]


def outcome(ruling: Ruling) -> list[Block]:
    failed = [[check.setting, check.name, check.reason] for check in ruling.checks if not check.passed]
    gate = f"the gate {ruling.gate}" if ruling.gate else "the run"
    if failed:
        verdict = f"FAILED: {gate}, on {len(failed)} of {counted(len(ruling.checks), 'check')}."
        return [Table("Failed checks", ["setting", "check", "reason"], failed, "lll"), verdict]
    return [f"PASSED: {gate}, on {counted(len(ruling.checks), 'check')}."] if ruling.gate else []


def junit(ruling: Ruling) -> str:
    """A case for each check; with no gate, each comparison is a case that only informs."""
    cases = [(check.setting, check.name, check.passed, check.reason) for check in ruling.checks]
    if not ruling.gate:
        cases += [
            (pair.setting, f"{pair.candidate} vs {pair.baseline}", True, pair.verdict) for pair in ruling.comparisons
        ]
    counts = {"tests": str(len(cases)), "failures": str(sum(not passed for _, _, passed, _ in cases)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts)
    suite = ElementTree.SubElement(root, "testsuite", counts, name=printable(ruling.name))
    properties = ElementTree.SubElement(suite, "properties")
    ElementTree.SubElement(properties, "property", name="answer", value=printable(ruling.answer))
    for setting, name, passed, reason in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(setting), name=printable(name))
        detail = ElementTree.SubElement(case, "system-out" if passed else "failure")
        detail.text = printable(reason)
        if not passed:
            detail.set("message", detail.text)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
