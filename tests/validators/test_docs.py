"""The pages on the judge are current. Run this file as a script to rewrite the tables of docs/symptoms.md."""

import doctest
import re
from pathlib import Path

import toolsoak_validators
from toolsoak_validators import BOUNDARIES, SYMPTOMS, Exchange, limits

DOCS = Path(__file__).resolve().parents[2] / "docs"
START = "<!-- Made from symptoms.py by `python tests/validators/test_docs.py`. Do not edit below. -->\n"


def symptoms_page():
    rows = ["", "## Boundaries", "", "| Boundary | First wrong sign | Next test |", "|---|---|---|"]
    rows += [f"| `{name}` | {layer.sign} | {layer.next_test} |" for name, layer in BOUNDARIES.items()]
    for outcome in dict.fromkeys(symptom.outcome for symptom in SYMPTOMS.values()):
        rows += ["", f"## Symptoms of `{outcome}`", "", "| Symptom | Meaning | Next test |", "|---|---|---|"]
        rows += [f"| `{name}` | {s.meaning} | {s.next_test} |" for name, s in SYMPTOMS.items() if s.outcome is outcome]
    return page("symptoms.md").partition(START)[0] + START + "\n".join(rows) + "\n"


def page(name):
    return (DOCS / name).read_text(encoding="utf-8")


def test_the_symptoms_page_is_current():
    assert page("symptoms.md") == symptoms_page(), "run: python tests/validators/test_docs.py"


def test_the_library_examples_run():
    source = "\n".join(re.findall(r"```pycon\n(.*?)```", page("library.md"), re.DOTALL))
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(source, {}, "library.md", None, 0))
    assert result.attempted > 10 and not result.failed


def test_every_public_name_and_field_is_documented():
    assert [name for name in toolsoak_validators.__all__ if f"`{name}" not in page("library.md")] == []
    assert [name for name in Exchange.__struct_fields__ if f"`{name}`" not in page("checking.md")] == []


def test_the_stated_limits_are_the_real_ones():
    sizes = [f"{size >> 20} MiB" for size in (limits.MAX_EVENT_BYTES, limits.MAX_RESPONSE_BYTES)]
    counts = [f"{count:,}" for count in (limits.MAX_DEPTH, limits.MAX_CALLS, limits.MAX_CHOICES)]
    assert re.findall(r"\| ([\d,]+(?: MiB)?) \|\n", page("checking.md"))[:5] == sizes + counts


def test_the_checking_example_prints_what_the_page_shows(tmp_path):
    from support import cli

    (line,) = re.findall(r"```json\n(\{\n.*?)```", page("checking.md"), re.DOTALL)
    (tmp_path / "example.json").write_text(line, encoding="utf-8")
    shown = re.findall(r"```console\n\$ toolsoak (.*?)\n(.*?)```", page("checking.md"), re.DOTALL)
    assert len(shown) == 2
    for command, output in shown:
        assert cli.toolsoak(*command.split(), cwd=tmp_path).out == output


if __name__ == "__main__":
    (DOCS / "symptoms.md").write_text(symptoms_page(), encoding="utf-8")
