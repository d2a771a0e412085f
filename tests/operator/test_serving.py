from deltadeck_operator.api import names
from deltadeck_operator.api.actions import Create, Delete, Replace
from tests.operator.objects import Story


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
