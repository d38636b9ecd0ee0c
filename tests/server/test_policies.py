import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from guardrail import PolicyError
from guardrail.server.policies import Policies
from guardrail.testing import confident
from tests.server.running import eventually, guard, policy, unstable, write

built = []


def provider(spec):
    built.append(confident(spec.name))
    return built[-1]


def scripted(name="Paris"):
    return {"provider": f"{__name__}:provider", "name": name}


async def settle(policies):
    await policies.refresh()
    await policies.refresh()


def action(policies):
    return policies.choose(None).policy.rules[0].action


def test_policy_is_chosen_by_its_name_or_its_models(serve, upstream):
    gateway = serve(guard(upstream), guard(model=confident("Rome"), name="team/strict"))
    for asked, chosen in (("bot", "bot"), ("mock", "bot"), ("team/strict", "team/strict")):
        assert gateway.chat(model=asked).json()["guardrail"]["policy"] == chosen
    assert [model.id for model in gateway.openai.models.list()] == ["bot", "team/strict"]
    assert gateway.openai.models.retrieve("team/strict").id == "team/strict"
    with pytest.raises(openai.NotFoundError, match="Did you mean"):
        gateway.openai.models.retrieve("bott")
    assert gateway.chat(model=None).status_code == 404


def test_only_policy_answers_under_any_name(serve, upstream):
    assert serve(guard(upstream)).chat(model="gpt-4o").json()["model"] == "mock"


def test_policies_that_cannot_be_served_do_not_start(tmp_path, upstream):
    with pytest.raises(PolicyError, match='two policies are named "bot"'):
        Policies([guard(upstream), guard(upstream)])
    with pytest.raises(PolicyError, match="needs a model block"):
        Policies([write(tmp_path / "p.yaml", policy())])
    with pytest.raises(PolicyError, match="at least one"):
        Policies([])


def test_edit_takes_effect_and_the_request_in_flight_ends_as_it_began(serve, upstream, tmp_path):
    go_on, reply = threading.Event(), unstable()
    upstream.reply = lambda body: ("slow" not in body or go_on.wait(60)) and reply(body)
    path = write(tmp_path / "p.yaml", policy(upstream, deadline_seconds=120))
    gateway = serve(path)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(gateway.chat, slow=True)
        eventually(lambda: upstream.requests)
        write(path, policy(upstream, "refuse"))
        eventually(lambda: gateway.chat().headers["x-guardrail-action"] == "refuse")
        go_on.set()
    decision = held.result().json()["guardrail"]
    assert (decision["action"], decision["checked"]) == ("abstain", True)


def test_broken_edit_is_reported_and_leaves_the_old_policy(serve, upstream, tmp_path, caplog):
    upstream.reply = unstable()
    path = write(tmp_path / "p.yaml", policy(upstream))
    gateway = serve(path)
    write(path, policy(upstream, "refus"))
    eventually(lambda: gateway.metric("guardrail_broken_policy_edits") == 1)
    health = gateway.http.get("/healthz")
    assert (health.status_code, health.json()["status"]) == (200, "degraded")
    for report in (health.json()["policies"]["bot"]["error"], caplog.text):
        assert "p.yaml:" in report and 'Did you mean "refuse"?' in report
    assert gateway.chat().headers["x-guardrail-action"] == "abstain"


async def test_every_kind_of_broken_edit_is_survived_and_can_be_mended(tmp_path, upstream):
    path = write(tmp_path / "p.yaml", policy(upstream))
    policies = Policies([path, guard(upstream, name="other")])
    served = policies.served[0]
    for breaking in (
        path.unlink,
        lambda: path.write_text(""),
        lambda: write(path, policy(upstream, name="other")),
        lambda: write(path, policy(upstream, calibration="absent.json")),
        lambda: write(path, policy(model={**upstream.model, "api_key_env": "NO_SUCH_KEY"})),
        lambda: write(path, policy(model={"provider": "json:loads", "name": "raises"})),
    ):
        before = served.guard
        breaking()
        await settle(policies)
        assert served.error and served.guard is before
        write(path, policy(upstream))
        await settle(policies)
        assert served.error is None and served.guard is not before


async def test_file_that_is_still_being_written_is_not_loaded(tmp_path, upstream):
    path = write(tmp_path / "p.yaml", policy(upstream))
    policies = Policies([path])
    for edit in ("warn", "refuse"):
        write(path, policy(upstream, edit))
        await policies.refresh()
        assert action(policies) == "abstain"
    await policies.refresh()
    assert action(policies) == "refuse"


async def test_swapped_link_is_an_edit(tmp_path, upstream):
    link = tmp_path / "p.yaml"
    link.symlink_to(write(tmp_path / "old.yaml", policy(upstream)))
    policies = Policies([link])
    link.unlink()
    link.symlink_to(write(tmp_path / "new.yaml", policy(upstream, "warn")))
    await settle(policies)
    assert action(policies) == "warn"


async def test_file_that_a_policy_names_is_watched_too(tmp_path, upstream):
    path = write(tmp_path / "p.yaml", policy(upstream))
    policies = Policies([path])
    document = policy(upstream, "escalate")
    document["rules"][0] |= {"to": upstream.model, "policy": "second.yaml"}
    write(path, document)
    await settle(policies)
    assert action(policies) == "abstain"
    write(tmp_path / "second.yaml", policy())
    await settle(policies)
    assert action(policies) == "escalate"


async def test_model_is_built_once_for_all_policies_and_edits(tmp_path):
    built.clear()
    paths = [write(tmp_path / f"{n}.yaml", policy(model=scripted(), name=n)) for n in "ab"]
    policies = Policies(paths)
    write(paths[0], policy(model=scripted(), name="renamed"))
    await settle(policies)
    assert (list(policies.guards()), len(built)) == (["renamed", "b"], 1)
    write(paths[0], policy(model=scripted("Rome"), name="a"))
    await settle(policies)
    assert (await policies.choose("a").aask("Where is it?")).text == "Rome"
