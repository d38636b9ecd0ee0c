import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from guardrail import Guard, PolicyError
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


def test_no_other_model_answers_than_the_one_named(serve, upstream):
    gateway = serve(guard(upstream))
    for send in (gateway.chat, gateway.respond, gateway.message):
        response = send(model="gpt-5.2")
        assert (response.status_code, "`allow`" in response.text) == (404, True)
    assert upstream.requests == []
    assert gateway.chat(model=None).status_code == 200


@pytest.mark.parametrize("preset", ["rag", "openai"])
def test_preset_passes_the_clients_model_on_and_checks_with_it(
    serve, upstream, monkeypatch, preset
):
    monkeypatch.setenv("OPENAI_BASE_URL", upstream.url)
    decision = serve(preset).chat(model="gpt-5.2").json()["guardrail"]
    assert (decision["model"], decision["checked"]) == ("gpt-5.2", True)
    assert {body["model"] for body in upstream.requests} == {"gpt-5.2"}


def test_block_without_a_name_passes_on_only_what_it_allows(serve, upstream, tmp_path):
    block = {"provider": "openai", "base_url": upstream.url, "allow": ["gpt-5*"]}
    gateway = serve(write(tmp_path / "p.yaml", policy(model=block)))
    for name in ("o3", "bot", None, "gpt-5/../../files", "gpt-5?a=b"):
        assert gateway.chat(model=name).status_code == 404, name
    assert upstream.requests == []
    assert gateway.chat(model="gpt-5.2").json()["guardrail"]["model"] == "gpt-5.2"


async def test_block_without_a_name_needs_its_key_at_the_start(tmp_path):
    block = {"provider": "openai", "api_key_env": "NO_SUCH_KEY"}
    with pytest.raises(PolicyError, match="set NO_SUCH_KEY"):
        await Policies([write(tmp_path / "p.yaml", policy(model=block))]).prepare()


def test_model_that_the_code_gave_is_never_swapped_for_the_providers(serve, upstream):
    bot = Guard(policy(model=upstream.model | {"allow": ["*"]}), model=confident("Rome"))
    assert serve(bot).chat(model="gpt-5.2").status_code == 404 and upstream.requests == []


async def test_days_budget_is_counted_over_all_models_and_across_an_edit(upstream, tmp_path):
    document = policy(model=upstream.model | {"allow": ["*"]}, budget={"day": {"calls": 2}})
    policies = Policies([path := write(tmp_path / "p.yaml", document)])
    before = policies.choose("bot")
    assert (await policies.choose("gpt-5.2").aask("Where is it?")).checked
    write(path, document)
    await settle(policies)
    assert policies.choose("bot") is not before
    for name in ("bot", "gpt-5.2", "o3"):
        assert "per day is spent" in (await policies.choose(name).aask("Where is it?")).error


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
