import pytest
from language import save_text_model, write_tables

QUICK = ["calibration.samples=64", "export.latency_seconds=0", "logger=none"]


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    """It has learned its task."""
    return save_text_model(tmp_path_factory.mktemp("bert"), steps=60)


@pytest.fixture(scope="session")
def tables(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("tables"))


@pytest.fixture
def quick():
    return list(QUICK)


@pytest.fixture
def text_job(bert, tables):
    return ["model=hf", f"model.name={bert}", "data=table", f"data.root={tables}", "data.batch_size=16", *QUICK]
