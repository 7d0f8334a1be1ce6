"""The run folder: its parts, its caps, damage, and the folders of earlier versions."""

import json
import shutil

import pyarrow as pa
import pytest

from support import cli, needs
from toolsoak.errors import UsageError
from toolsoak.plan import Case, Plan, Settings, Stage
from toolsoak.store import parts, records, writer
from toolsoak.store.reader import open_run

KEPT = ["format-1"]


@pytest.fixture
def folder(tmp_path):
    plan = Plan(nonce=1, started_at=0, settings=Settings(), servers=[], cases=[Case(id="one", family="simple")])
    made = writer.RunWriter(tmp_path, plan)
    for number in (1, 2):
        made.add_stage(stage := Stage(name=f"stage-{number}", role="ramp", concurrency=1, number=number))
        made.add_event(records.StageStarted(0, stage))
    return made


def add_parts(folder, indexes):
    for index in indexes:
        folder.add_results("worker", [records.Result(1, index, 0, 0, "replica", 0.0)])
        folder.flush()


def stored(path):
    return pa.Table.from_batches(open_run(path).batches(["index"]))["index"].to_pylist()


def test_parts_are_merged_as_the_run_goes_and_at_its_end(folder):
    add_parts(folder, range(65))
    assert (len(list(folder.path.glob("results/*"))), stored(folder.path)) == (2 + 5, list(range(65)))
    folder.close()
    assert (len(list(folder.path.glob("results/*"))), stored(folder.path)) == (1, list(range(65)))


def test_a_crash_in_a_merge_repeats_no_row(folder, tmp_path_factory):
    add_parts(folder, range(3))
    before = shutil.copytree(folder.path / "results", tmp_path_factory.mktemp("before") / "results")
    parts.merge(folder.path / "results")
    shutil.copytree(before, folder.path / "results", dirs_exist_ok=True)
    add_parts(folder, [3])
    assert stored(folder.path) == [0, 1, 2, 3]


def test_rows_that_could_not_be_written_are_kept_for_the_next_try(folder):
    (folder.path / "results").rmdir()
    with pytest.raises(FileNotFoundError):
        add_parts(folder, [0])
    (folder.path / "results").mkdir()
    add_parts(folder, [1])
    assert stored(folder.path) == [0, 1]


@pytest.mark.parametrize(
    ("cap", "value", "kept"), [("MAX_EVIDENCE_BYTES", 30, 3), ("MAX_EVIDENCE", 4, 4), ("MAX_EVIDENCE_OF_A_KIND", 5, 5)]
)
def test_past_a_cap_each_symptom_of_each_stage_keeps_a_sample(folder, monkeypatch, cap, value, kept):
    monkeypatch.setattr(writer, cap, value)
    for stage, symptom in [(1, "frequent")] * 20 + [(1, "isolated"), (2, "frequent")]:
        folder.add_evidence(records.Evidence(stage, [symptom], json.dumps(symptom).encode()))
    folder.close()
    assert cli.evidence(folder.path) == ["frequent"] * kept + ["isolated", "frequent"]


def test_a_line_that_a_crash_cut_short_is_passed_over(folder):
    folder.flush()
    with (folder.path / "journal.jsonl").open("a") as file:
        file.write('{"event":"Fini')
    assert (len(open_run(folder.path).stages), open_run(folder.path).finished) == (2, None)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("plan.json", "{", "plan.json is damaged"),
        ("plan.json", '{"format_version": 2}', "from a newer toolsoak"),
        ("journal.jsonl", "nonsense\n", "line 1 is damaged"),
        ("journal.jsonl", '{"event": "Issued", "at": 0, "number": 3, "requests": 1}\n', "stage 3 never starts"),
        ("results/000000-000000.parquet", "PAR1", "is damaged"),
    ],
)
def test_damage_is_named(folder, name, text, message):
    folder.close()
    (folder.path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        stored(folder.path)


def test_a_folder_in_use_is_never_chosen(folder):
    with pytest.raises(UsageError, match="never overwritten"):
        writer.choose_folder(folder.path, "run")


def test_the_documented_columns_are_the_stored_ones():
    page = (needs.ROOT / "docs" / "run-folder.md").read_text()
    assert [name for name in parts.SCHEMA.names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("kept", KEPT)
def test_a_kept_run_folder_still_opens(kept, tmp_path):
    """Never rewrite these folders: they stand for those that users have."""
    kept = needs.ROOT / "tests" / "fixtures" / "runs" / kept
    then, copy = cli.summary(kept), shutil.copytree(kept, tmp_path / "run")
    (copy / "summary.json").unlink()
    done = cli.toolsoak("report", copy)
    now = cli.summary(copy)
    for key in ("verdict", "onset_concurrency", "boundary", "outcomes", "requests"):
        assert now[key] == then[key]
    assert done.code == 1
    assert cli.evidence(kept)[0]["context"]["findings"][0]["symptom"] in (copy / "report.html").read_text()
    compared = cli.toolsoak("compare", kept, copy, cwd=tmp_path)
    assert compared.code in (0, 3), compared.text
