"""The example manifest agrees with itself and with the command."""

import pytest

from tuner.cli import root
from tuner.core.resources import shipped

yaml = pytest.importorskip("yaml")


def test_the_daemonset_runs_a_real_command_on_folders_that_outlive_it():
    spec = yaml.safe_load((shipped("configs") / "daemonset.yaml").read_text())["spec"]
    assert spec["selector"]["matchLabels"] == spec["template"]["metadata"]["labels"]
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    _, group, name, *options = container["command"]
    command = root.get_command(None, group).get_command(None, name)
    assert command.make_context(name, options).params["foreground"]
    for probe in (container["startupProbe"], container["livenessProbe"]):
        _, name, *options = probe["exec"]["command"]
        listens = root.get_command(None, name).make_context(name, options).params["timeout"]
        assert float(listens) < probe["timeoutSeconds"]

    variables = {each["name"]: each.get("value") for each in container["env"]}
    on_host = {each["name"] for each in pod["volumes"] if "hostPath" in each}
    lasting = {each["mountPath"] for each in container["volumeMounts"] if each["name"] in on_host}
    assert {variables["TUNER_HOME"], variables["TRITON_CACHE_DIR"]} == lasting
    assert variables["TUNER_DATABASE_URL"] is None, "the password belongs in a secret"
