from warplab.core.project import find_project_root
from warplab.integrations.mlflow.uri import get_tracking_uri


def test_project_root_is_resolved_from_subdirectory(tmp_path, monkeypatch):
    (tmp_path / ".dvc").mkdir()
    (subdirectory := tmp_path / "pipelines" / "paper").mkdir(parents=True)
    monkeypatch.chdir(subdirectory)
    assert get_tracking_uri() == tmp_path / "mlflow.db"


def test_database_in_parent_directory_does_not_mark_project_root(tmp_path, monkeypatch):
    (tmp_path / "mlflow.db").touch()
    (subdirectory := tmp_path / "work").mkdir()
    monkeypatch.chdir(subdirectory)
    assert find_project_root() == subdirectory
    (tmp_path / "params.yaml").touch()
    assert find_project_root() == tmp_path


def test_queued_experiment_uses_dvc_root(tmp_path, monkeypatch):
    (tmp_path / ".dvc").mkdir()
    monkeypatch.setenv("DVC_ROOT", str(tmp_path / "real"))
    assert get_tracking_uri() == tmp_path / "real" / "mlflow.db"


def test_tracking_uri_environment_variable_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///other.db")
    assert get_tracking_uri() == tmp_path / "other.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert get_tracking_uri() == "http://127.0.0.1:5000"
