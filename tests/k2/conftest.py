import pytest

from benchmarks.lang_dirs import MODEL_BY_UNITS, build_lang_dir


@pytest.fixture(scope="session")
def lang(data, tmp_path_factory):
    """`lang(model)` is a lang dir with the pruned trigram's HLG, made by the scripts in local/."""
    root, units = (
        tmp_path_factory.mktemp("langs"),
        {model: key for key, model in MODEL_BY_UNITS.items()},
    )
    return lambda model: build_lang_dir(data, units[model], root=root)
