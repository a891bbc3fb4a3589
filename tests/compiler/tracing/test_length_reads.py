"""The tables of code that is generic in lengths name it by text, so a rename could pass unseen."""

from pathlib import Path

from npgrad.compiler.tracing import length_reads


def test_the_listed_files_exist():
    for prefix in length_reads._GENERIC_FILES:
        assert any(Path(prefix).parent.glob(f"{Path(prefix).name}*")), prefix


def test_the_listed_functions_exist():
    for file, name in length_reads._GENERIC_FUNCTIONS:
        assert f"def {name}(" in Path(file).read_text(encoding="utf-8"), name
