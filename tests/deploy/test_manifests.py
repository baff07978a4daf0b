"""The Dockerfile and the Kubernetes manifest agree with the service's settings and routes."""

import re
from pathlib import Path

import httpx
import pytest
import yaml
from pydantic import ValidationError

from pointserve import __version__
from pointserve.server.settings import Settings
from tests.support.server import run_server

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"(POINTSERVE_\w+)=(\S+)", DOCKERFILE))
DEPLOYMENT, SERVICE = yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
SECRET = "from-the-secret"
POD_ENV = IMAGE_ENV | {entry["name"]: entry.get("value", SECRET) for entry in CONTAINER["env"]}


@pytest.fixture
def load_settings(monkeypatch):
    def read(env):
        for name, value in env.items():
            assert name.removeprefix("POINTSERVE_").lower() in Settings.model_fields
            monkeypatch.setenv(name, value)
        return Settings()

    return read


def test_the_image_listens_on_its_exposed_port_as_non_root(load_settings):
    settings = load_settings(IMAGE_ENV)
    assert settings.host == "0.0.0.0"
    assert f"\nEXPOSE {settings.port}\n" in DOCKERFILE
    # Kubernetes can verify runAsNonRoot only for a numeric user.
    assert re.search(r"^USER [1-9]\d*:", DOCKERFILE, re.MULTILINE)


def test_the_kubernetes_service_matches_the_pod_and_image_version(load_settings):
    (port,), (exposed,) = CONTAINER["ports"], SERVICE["spec"]["ports"]
    assert port["containerPort"] == load_settings(POD_ENV).port
    assert exposed["targetPort"] == port["name"]
    labels = POD["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == labels
    assert CONTAINER["image"] == f"pointserve:{__version__}"


def test_a_pod_serves_the_models_in_its_variable(load_settings):
    assert load_settings(POD_ENV).model == []
    assert load_settings(POD_ENV | {"POINTSERVE_MODEL": "a=b:c,d=e:f"}).model == ["a=b:c", "d=e:f"]


def test_a_pod_does_not_start_without_its_key(load_settings):
    with pytest.raises(ValidationError, match="api-key"):
        load_settings({name: value for name, value in POD_ENV.items() if value != SECRET})


def test_service_links_are_off_since_they_would_break_the_settings(load_settings):
    with pytest.raises(ValidationError, match="port"):
        load_settings({f"{SERVICE['metadata']['name'].upper()}_PORT": "tcp://pointserve:8000"})
    assert POD["spec"]["enableServiceLinks"] is False


def test_a_pod_has_time_to_drain(load_settings):
    _, sleep = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    shutdown_seconds = int(sleep) + load_settings(POD_ENV).drain_timeout + 5
    assert POD["spec"]["terminationGracePeriodSeconds"] > shutdown_seconds


def test_the_image_uses_a_given_key_and_has_an_explicit_opt_out(load_settings):
    assert load_settings(IMAGE_ENV).api_key != load_settings(IMAGE_ENV).api_key
    assert load_settings({"POINTSERVE_ALLOW_UNAUTHENTICATED": "true"}).api_key is None
    settings = load_settings({"POINTSERVE_API_KEY": SECRET})
    assert (settings.api_key, settings.generated_api_key) == (SECRET, None)


def test_the_image_prints_a_generated_key_once_and_the_probes_are_public():
    with (
        run_server("--host", "127.0.0.1", env=IMAGE_ENV) as server,
        httpx.Client(base_url=server.url, headers={"host": "pointserve:8000"}) as http,
    ):
        for name in "startupProbe", "readinessProbe", "livenessProbe":
            probe = CONTAINER[name]["httpGet"]
            assert probe["port"] == CONTAINER["ports"][0]["name"]
            assert http.get(probe["path"]).status_code == 200
        assert http.get("/v1/ops").status_code == 401
        [key] = re.findall(r"generated the API key (\w{64})", server.log)
        assert http.get("/v1/ops", headers={"authorization": f"Bearer {key}"}).status_code == 200
        assert server.log.count(key) == 1
