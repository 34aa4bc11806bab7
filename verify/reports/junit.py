"""Renders a report as JUnit XML: a suite per subject, and a case per check."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from samebits._verify.core.checks import Report
from samebits._verify.core.text import escape_line
from samebits._verify.reports import summary
from samebits._verify.reports.findings import build_finding

_OUTCOMES = {"mismatch": "failure", "unchecked": "skipped"}
_COUNT_ATTRIBUTES = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(report: Report) -> str:
    """Return `report` as JUnit XML."""
    root = Element("testsuites", name=escape_line(report.title))
    for subject, checks in summary.group_by_subject(report.checks).items():
        suite, notes = SubElement(root, "testsuite", name=escape_line(subject)), []
        for check in checks:
            if check.status == "note":
                finding = build_finding(check, report.value_labels)
                notes.append(f"{finding.headline}\n{finding.format_details()}".strip())
                continue
            case = SubElement(suite, "testcase", classname=escape_line(subject), name=escape_line(check.claim))
            properties = SubElement(case, "properties")
            for name, value in {"depth": check.depth, "code": check.code, "target": check.target}.items():
                if value:
                    SubElement(properties, "property", name=name, value=escape_line(value))
            if check.status != "ok":
                finding = build_finding(check, report.value_labels)
                SubElement(case, _OUTCOMES[check.status], message=finding.headline).text = finding.format_details()
        if notes:
            SubElement(suite, "system-out").text = "\n".join(notes)
    _add_verdict(root, report)
    for element in (root, *root):
        element.attrib |= {name: str(len(element.findall(f".//{tag}"))) for name, tag in _COUNT_ATTRIBUTES.items()}
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'


def _add_verdict(root: Element, report: Report) -> None:
    """Add a summary suite. An incomplete report gets an error, since CI treats skipped cases as passed."""
    suite = SubElement(root, "testsuite", name="samebits")
    summary_line = escape_line(summary.format_summary(report))
    if report.verdict == "incomplete":
        case = SubElement(suite, "testcase", classname="samebits", name="everything was checked")
        SubElement(case, "error", message=summary_line)
    gates = [escape_line(f"gate {gate.name}: {gate.verdict} ({gate.rule})") for gate in report.gates]
    SubElement(suite, "system-out").text = "\n".join([summary_line, *gates])
