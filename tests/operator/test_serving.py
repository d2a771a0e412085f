from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Create, Delete, Replace
from deltadeck_operator.api.observed import ServerStatus
from tests.operator.objects import Story, told


def serving(**fields):
    story = Story(storage={"claimName": "store"}, serving={"tokenSecret": "token", **fields})
    for action in story.act(Create):
        action.body["metadata"] |= {"uid": action.kind, "resourceVersion": "1"}
        story.serving[action.kind] = action.body
    return story


def test_a_server_only_reads_the_store_and_takes_users_text_as_text():
    template = serving(tables=["$(DELTADECK_SERVE_TOKEN)"]).serving["deployments"]["spec"][
        "template"
    ]
    (container,) = template["spec"]["containers"]
    assert container["command"][-1] == "--table=$$(DELTADECK_SERVE_TOKEN)"
    assert container["volumeMounts"][0]["readOnly"]
    assert names.CHECKPOINT not in template["metadata"]["labels"]


def test_the_deployment_follows_the_spec_and_goes_with_it():
    story = serving()
    assert not story.act()
    assert story.condition("Serving") == ("False", "Unavailable")
    story.serving["deployments"]["status"] = {"availableReplicas": 1}
    story.change(serving={"tokenSecret": "token", "replicas": 3})
    (replaced,) = story.act(Replace)
    assert (replaced.kind, replaced.body["spec"]["replicas"]) == ("deployments", 3)
    assert story.condition("Serving") == ("True", "Available")

    story.change()
    assert {action.kind for action in story.act(Delete)} == {"deployments", "services"}
    story.serving.clear()
    story.act()
    assert "Serving" not in {condition.type for condition in story.status.conditions}


def test_a_server_gets_its_options_its_certificate_and_its_disk():
    story = serving(step="prod", keys={"emb": "ids"}, workers=2, tlsSecret="tls")
    (server,) = story.serving["deployments"]["spec"]["template"]["spec"]["containers"]
    assert {"--step=prod", "--keys=emb=ids", "--workers=2", "--host="} <= set(server["command"])
    assert server["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    asked = {"cpu": "500m", "memory": "1536Mi", "ephemeral-storage": "2048Mi"}
    assert server["resources"]["requests"] == asked
    story.status.state_bytes = 2**20
    assert not story.act(Replace)
    story.status.state_bytes = 5 * 2**30
    assert "16384Mi" in str(story.act(Replace))


def test_a_checkpoint_that_the_servers_refuse_shows():
    story = serving()
    story.servers = [ServerStatus(step=420), ServerStatus(step=410, non_finite=430)]
    assert "NaN" in told(story.act())["NotFinite"]
    assert story.status.served_step == 410
    story.servers = [ServerStatus(step=440)]
    assert not told(story.act())
    assert story.condition("ServingCurrent") == ("True", "Current")
