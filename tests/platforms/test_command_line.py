"""The command line with each platform's names, shells and streams."""

import ctypes
import os
import shutil
import subprocess

import pytest

from tests.support import child_environment
from tests.support.command_line import saved
from tests.support.serving import COMMAND, aiotf_command

pytestmark = pytest.mark.everywhere


@pytest.mark.windows
def test_wildcards_are_expanded_where_the_shell_does_not(echo):
    saved("run [1]/b.csv", "x\n2\n"), saved("run [1]/a.csv", "x\n1\n"), saved("run 1/a.csv", "x\n9\n")
    assert echo(r"run [1]\*.csv").column() == [1, 2]
    assert echo(r"run [1]\b.csv").column() == [2]
    assert r"run [1]\*.tsv" in echo(r"run [1]\*.tsv", status=1).errors


@pytest.mark.windows
def test_files_that_windows_hides_are_no_records(echo):
    saved("photos/new/a.jpg", "a")
    assert ctypes.WinDLL("kernel32").SetFileAttributesW(saved("photos/Thumbs.db", "t"), 2)
    assert echo("photos", dtype="string").rows == [{"path": "new/a.jpg", "y": "a"}]
    assert echo(r"photos\*", "--format=files", dtype="string").column() == ["a"]


def test_results_can_go_to_the_null_device(echo):
    assert echo(saved("in.csv", "x\n1\n"), "-o", os.devnull) == ([], "")


def test_line_ends_and_end_of_file_marks_pass_unchanged(echo):
    text = "a\r\nb\x1ac\n\u65e5"
    assert echo(saved("in.csv", f'x\n"{text}"\n'), "-o", "out.csv", dtype="string") == ([], "")
    assert echo("out.csv", "--input=x=y", dtype="string").column() == [text]


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_a_model_in_a_folder_of_any_name_is_shown_in_any_code_page(exports, tmp_path, encoding):
    folder = shutil.copytree(exports / "adds_1", tmp_path / "Jos\xe9 \u65e5\u672c")
    environment = child_environment(PYTHONIOENCODING=encoding)
    shown = subprocess.run([*COMMAND, "show", folder], env=environment, capture_output=True, timeout=120)
    assert (shown.returncode, shown.stderr) == (0, b"")
    assert folder.name.encode(encoding, "backslashreplace") in shown.stdout


@pytest.mark.slow
@pytest.mark.windows
def test_workers_are_refused_in_one_line(exports):
    errors = aiotf_command("serve", exports / "adds_1", "--port=0", "--workers=2", exit_code=1)[1]
    assert errors == "aiotf: --workers must be 1 on Windows, where processes cannot share a port.\n"
